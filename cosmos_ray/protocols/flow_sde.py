"""Flow-SDE: a flow's steps are made random, and so have log-probs, without changing its law."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cosmos_ray.protocols.schedule import Schedule

_PURE_NOISE = 0.99  # above it, the formula's pole is too near


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor  # [rows, ...]
    std: Tensor  # one for each row, with as many dimensions

    def log_density(self, x: Tensor) -> Tensor:
        """Of each value."""
        scaled = (x - self.mean) / self.std
        return -scaled.square() / 2 - self.std.log() - math.log(2 * math.pi) / 2


def noisy_step(x: Tensor, velocity: Tensor, t: Tensor, after: Tensor, scale: float) -> Gaussian:
    """The next state's law. `t` and `after` are each row's noise levels around the step."""
    t, after = (each.view(-1, *[1] * (x.dim() - 1)) for each in (t, after))
    sigma = scale * (t / (1 - torch.where(t > _PURE_NOISE, after, t))).sqrt()
    data, noise, dt = x - t * velocity, x + (1 - t) * velocity, t - after
    mean = (1 - after) * data + (after - sigma.square() * dt / (2 * t)) * noise
    return Gaussian(mean, sigma * dt.sqrt())


class NoisySchedule(Schedule):
    """Every step is random but the last, whose noise would stay in the sample."""

    def __init__(self, sigmas: Sequence[float], scale: float) -> None:
        super().__init__(sigmas)
        self._scale = scale

    def step(self, index: int, velocity: Tensor, x: Tensor, noise: torch.Generator) -> Tensor:
        if index == len(self.timesteps) - 1:
            return super().step(index, velocity, x, noise)
        t, after = x.new_tensor(self.sigmas[index : index + 2])
        law = noisy_step(x, velocity, t, after, self._scale)
        return law.mean + law.std * torch.randn(x.shape, generator=noise).to(x.device)
