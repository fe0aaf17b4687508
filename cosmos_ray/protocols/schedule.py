"""The noise levels that a flow passes through, and the step from each to the next."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Schedule:
    """Euler's steps. Other kinds may remember theirs, so each job needs its own."""

    def __init__(self, sigmas: Sequence[float], timesteps: Sequence[float] = ()) -> None:
        self.sigmas = list(sigmas)  # falling, and the last is 0
        self.timesteps = list(timesteps) or [1000 * sigma for sigma in sigmas[:-1]]

    def step(self, index: int, velocity: Tensor, x: Tensor, noise: torch.Generator) -> Tensor:
        return x + (self.sigmas[index + 1] - self.sigmas[index]) * velocity

    def restart(self, rows: Sequence[int]) -> None:
        """Of a state that stacks several rows, these are not where the last step led."""
