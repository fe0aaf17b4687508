"""A generator's schedules, by Diffusers' schedulers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from torch import Tensor

from cosmos_ray.protocols.schedule import Schedule

EDM_SIGMA_MIN = 0.002
_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


class Solver(Schedule):
    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler.sigmas.tolist(), scheduler.timesteps.tolist())
        self.scheduler = scheduler
        scheduler.set_begin_index(0)  # it would look its first timestep up, and two may be equal

    def step(self, index: int, velocity: Tensor, x: Tensor, noise: torch.Generator) -> Tensor:
        stochastic = self.scheduler.config.get("stochastic_sampling")
        options = {"generator": noise} if stochastic else {}
        timestep = self.scheduler.timesteps[index]
        return self.scheduler.step(velocity[None], timestep, x[None], **options).prev_sample[0]


def unipc(config: Mapping[str, Any], steps: int, shift: float, native: bool) -> Solver:
    """Evenly spaced and then shifted. The `native` spacing ends at 0, the other at 0.001."""
    options = _FLOW | {"flow_shift": shift, "use_karras_sigmas": False}
    scheduler = UniPCMultistepScheduler.from_config(dict(config), **options)
    first = 1 - 1 / scheduler.config.num_train_timesteps
    scheduler.set_timesteps(steps, sigmas=np.linspace(first, 0, steps + 1)[:-1] if native else None)
    return Solver(scheduler)


def edm(config: Mapping[str, Any], steps: int, sigma_max: float) -> Solver:
    """UniPC over EDM's noise levels."""
    levels = {"use_karras_sigmas": True, "sigma_min": EDM_SIGMA_MIN, "sigma_max": sigma_max}
    scheduler = UniPCMultistepScheduler.from_config(dict(config), **_FLOW | levels)
    scheduler.set_timesteps(steps)
    return Solver(scheduler)


def distilled(config: Mapping[str, Any], sigmas: Sequence[float]) -> Solver:
    """Each step guesses the clean sample and adds fresh noise, unless the config says not to."""
    stochastic = config.get("stochastic_sampling", True)
    scheduler = FlowMatchEulerDiscreteScheduler(
        shift=config.get("shift", 1.0), stochastic_sampling=stochastic
    )
    scheduler.set_timesteps(sigmas=list(sigmas))
    return Solver(scheduler)
