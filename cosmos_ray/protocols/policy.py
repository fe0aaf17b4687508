"""A robot's policy, of any family. It sees the model's own spaces, and no client's keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Observation:
    images: tuple[np.ndarray, ...]  # bytes [H, W, 3]: one for each camera, or all in one picture
    state: np.ndarray  # float32 [T, D], normalised, the newest last; T may be 0
    prompt: str
    seed: int
    wants_video: bool = False


@dataclass(frozen=True)
class Decision:
    actions: np.ndarray  # float32 [T, D], normalised
    video: np.ndarray | None = None  # bytes [T, H, W, 3]: what a world model expects to see


class Policy(Protocol):
    def act(self, observations: Sequence[Observation]) -> list[Decision]:
        """One for each. Observations do not affect each other."""
