"""A robot's policy, of any family. It sees the model's own spaces, and no client's keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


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


class Cloning(NamedTuple):
    """Asks for the velocity's errors, with each row's `actions` at a level of its seed's noise."""

    seeds: Sequence[int]
    levels: Sequence[float]


class Retake(NamedTuple):
    """Asks how likely each row's random step is now, and what its view is worth."""

    noise_level: float


class Retaken(NamedTuple):
    logprobs: "Tensor"
    values: "Tensor | None"  # without a value head
