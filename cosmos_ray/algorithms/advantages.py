"""Credit within a group of completions of one prompt."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from cosmos_ray.protocols.batch import Fields, Row
from cosmos_ray.protocols.tokens import common_prefix

STD_EPSILON = 1e-6
# Rewards closer than this share of their size differ by rounding alone.
TIE_TOLERANCE = 1e-6


def is_informative(group: Sequence[Row]) -> bool:
    rewards = [row.reward for row in group if math.isfinite(row.reward)] or [0.0]
    return not math.isclose(min(rewards), max(rewards), rel_tol=TIE_TOLERANCE, abs_tol=1e-12)


def with_advantages(group: Sequence[Row], normalize: bool) -> list[Row]:
    """A row without a reward takes no loss, and leaves the others' statistics alone."""
    rewards = [row.reward for row in group if math.isfinite(row.reward)]
    mean, scale = 0.0, math.inf
    if is_informative(group):
        mean = statistics.fmean(rewards)
        scale = statistics.pstdev(rewards) + STD_EPSILON if normalize else 1.0
    return [
        replace(row, advantage=(row.reward - mean) / scale)
        if math.isfinite(row.reward)
        else replace(row, advantage=0.0, ignored=row.cost)
        for row in group
    ]


def ignore_shared_openings(group: Sequence[Row], fields: Sequence[Fields], least: int) -> list[Row]:
    """An opening of `least` tokens or more that led to different rewards explains neither."""
    tokens = [own["token_ids"] for own in fields]
    revised = []
    for row, own in zip(group, tokens, strict=True):
        rivals = [t for other, t in zip(group, tokens, strict=True) if is_informative([row, other])]
        shared = max((common_prefix(own, rival) for rival in rivals), default=0)
        revised.append(replace(row, ignored=max(row.ignored, shared)) if shared >= least else row)
    return revised
