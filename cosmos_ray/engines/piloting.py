"""Between a simulator's views and a policy, by the very transforms that a server applies."""

from collections.abc import Sequence

import numpy as np

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.models.robots.transforms import commands_of, observation_of
from cosmos_ray.protocols.episodes import Look
from cosmos_ray.protocols.policy import Decision, Observation
from cosmos_ray.protocols.simulator import View


def observations_of(
    views: Sequence[View], looks: Sequence[Look], rules: Conventions, exploring: bool = False
) -> list[Observation]:
    fixed = rules.deterministic_seed and not exploring
    seeds = [rules.seed if fixed else look.seed for look in looks]
    return [observation_of(view, rules, seed) for view, seed in zip(views, seeds, strict=True)]


def commands_for(
    decisions: Sequence[Decision], views: Sequence[View], rules: Conventions
) -> list[np.ndarray]:
    pairs = zip(decisions, views, strict=True)
    return [commands_of(each.actions, view, rules)[: rules.executed] for each, view in pairs]
