"""A checkpoint's policy, of any family, ready to act."""

import torch

from cosmos_ray.config.conventions import COSMOS3, Conventions
from cosmos_ray.config.policy import PolicySettings
from cosmos_ray.engines.actions import ActionSampler
from cosmos_ray.inference.jobs import Setup
from cosmos_ray.models.cosmos3.card import KEY
from cosmos_ray.models.policies.base import FlowPolicy
from cosmos_ray.models.policies.network import family_class, load_policy
from cosmos_ray.models.source import model_folder
from cosmos_ray.protocols.policy import Policy


def open_policy(setup: Setup, rules: Conventions, device: torch.device) -> Policy:
    if rules.family == COSMOS3:
        from cosmos_ray.inference.policies.cosmos3 import Cosmos3Policy  # Diffusers is slow

        return Cosmos3Policy(setup, rules, device)
    kind, options, source = family_class(rules.family), setup.settings, setup.card.source
    if not (isinstance(kind, type) and issubclass(kind, FlowPolicy)):
        return kind(setup, rules, device)
    folder = model_folder(PolicySettings(path=source.path, revision=source.revision), key=KEY)
    dtype = getattr(torch, options.precision_on(device.type))
    return ActionSampler(load_policy(folder, rules, device, dtype), options.use_cuda_graphs)
