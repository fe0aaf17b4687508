"""A family as a module: built without weights, given a value head, and fed with stacked rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies import FAMILIES
from cosmos_ray.models.policies.base import FlowPolicy, Inputs
from cosmos_ray.models.policies.weights import PolicyWeights
from cosmos_ray.parallel.sharding import freeze_as, load_shards
from cosmos_ray.plugins import load_object


def family_class(name: str) -> Any:
    return load_object(FAMILIES.get(name, name), "family")


def empty_policy(folder: Path, rules: Conventions, *more: Any) -> FlowPolicy:
    kind = family_class(rules.family)
    if not (isinstance(kind, type) and issubclass(kind, FlowPolicy)):
        raise UserError(
            f"family: {rules.family} is no subclass of {FlowPolicy.__module__}.FlowPolicy."
        )
    with init_empty_weights(include_buffers=False):
        family = kind(folder, rules, *more)
    family.library.float().eval()  # dropout would set the trainer apart from the sampler
    return family


def load_policy(
    folder: Path, rules: Conventions, device: torch.device, dtype: torch.dtype
) -> FlowPolicy:
    """For acting alone."""
    family = empty_policy(folder, rules)
    family.device, family.dtype = device, dtype
    freeze_as(family.library, dtype)
    load_shards(family.library, device, PolicyWeights(family).read)
    return family


def stacked(rows: Sequence[Inputs], device: torch.device) -> dict[str, Tensor]:
    batch = {}
    for name in rows[0]:
        arrays = [row[name] for row in rows]
        if len({array.shape for array in arrays}) > 1:
            longest, rest = max(map(len, arrays)), [(0, 0)] * (arrays[0].ndim - 1)
            arrays = [np.pad(array, [(0, longest - len(array)), *rest]) for array in arrays]
        batch[name] = torch.from_numpy(np.stack(arrays)).to(device)
    return batch


def value_head(features: int, width: int = 256) -> nn.Module:
    layers = [each for size in (features, width) for each in (nn.Linear(size, width), nn.SiLU())]
    return nn.Sequential(nn.LayerNorm(features), *layers, nn.Linear(width, 1))
