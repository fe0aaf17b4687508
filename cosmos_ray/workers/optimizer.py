"""AdamW on fp32 master weights, with clipping and a learning rate that follows from the step."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from cosmos_ray.budget import runs_within
from cosmos_ray.config.training import OptimizerSettings
from cosmos_ray.errors import UserError
from cosmos_ray.parallel.sharding import local
from cosmos_ray.protocols.batch import Metrics

STREAMED_BYTES = 2**29  # of offloaded moments, on the card at a time
_MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(settings: OptimizerSettings, step: int, max_steps: int) -> float:
    """Steps count from 1. Decay reaches its floor just after the last, so none is wasted."""
    warmup, start = settings.warmup_steps, settings.warmup_start_ratio
    if step <= warmup:
        if start is None:
            return settings.lr * step / warmup
        return settings.lr * (start + (1 - start) * (step - 1) / warmup)
    done = min((step - warmup - 1) / max((settings.cycle_steps or max_steps) - warmup, 1), 1)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    floor = settings.min_lr_ratio
    return settings.lr * (floor + (1 - floor) * left[settings.schedule])


def _norm_on_one_rank(gradients: Mapping[str, Tensor]) -> float:
    return torch.nn.utils.get_total_norm(gradients.values()).item()


class Optimizer:
    def __init__(
        self,
        library: nn.Module,
        multipliers: Mapping[str, float],
        settings: OptimizerSettings,
        max_steps: int,
        complete: Callable[[Mapping[str, Tensor]], float] = _norm_on_one_rank,
        offload: bool = False,
    ) -> None:
        """It trains the parameters in `multipliers`, each at that multiple of the rate.

        `complete` finishes the gradients' sums over ranks, and returns their norm.
        """
        if idle := settings.idle_steps(max_steps):
            raise UserError(
                f"optimizer.cycle_steps={settings.cycle_steps} leaves a learning rate of 0 for the "
                f"last {idle} of rl.max_steps={max_steps}. Raise it, or set optimizer.min_lr_ratio."
            )
        self._settings, self._max_steps = settings, max_steps
        self._complete, self._offload = complete, offload
        self._parameters = {name: library.get_parameter(name) for name in multipliers}
        self._groups: dict[float, list[str]] = {}
        for name, times in multipliers.items():
            self._groups.setdefault(times, []).append(name)
        self._state: dict[str, Tensor] = {}

    def gradients(self) -> tuple[dict[str, Tensor], float]:
        """With their norm. A collective, once for each update."""
        gradients = {
            # None where every row was skipped: the same update as for zeros.
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for name, parameter in self._parameters.items()
        }
        return gradients, self._complete(gradients)

    @torch.no_grad()
    def step(self, step: int) -> Metrics:
        gradients, norm = self.gradients()
        rate = learning_rate(self._settings, step, self._max_steps)
        if finite := math.isfinite(norm):
            if 0 < (limit := self._settings.grad_clip_norm) < norm:
                for gradient in gradients.values():
                    local(gradient).mul_(limit / (norm + 1e-6))
            at_once = STREAMED_BYTES if self._offload else sys.maxsize
            for times, group in self._groups.items():
                for names in runs_within(at_once, group, lambda n: 2 * local(gradients[n]).nbytes):
                    self._update({name: gradients[name] for name in names}, rate * times)
        self.clear_gradients()
        return {
            "train/grad_norm": norm,
            "train/learning_rate": rate,
            "train/skipped_update_count": float(not finite),
        }

    def clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """The live state tensors by name, created if no step has run yet."""
        for name, parameter in self._parameters.items() if not self._state else ():
            home: dict[str, Any] = {}
            if self._offload and parameter.is_cuda:
                home = {"device": "cpu", "pin_memory": True}
            self._state[f"{name}.step"] = torch.zeros((), device=parameter.device)
            self._state |= {f"{name}.{m}": torch.zeros_like(parameter, **home) for m in _MOMENTS}
        return self._state

    def _update(self, gradients: Mapping[str, Tensor], rate: float) -> None:
        """Offloaded moments visit the card for this, so the arithmetic is the same."""
        settings, state, count = self._settings, self.state(), len(gradients)
        weights = [local(self._parameters[name]) for name in gradients]
        kept = [local(state[f"{name}.{moment}"]) for moment in _MOMENTS for name in gradients]
        moments = [own.to(weights[0].device, non_blocking=True, copy=self._offload) for own in kept]
        adamw(
            weights,
            list(map(local, gradients.values())),
            moments[:count],
            moments[count:],
            [],
            [state[f"{name}.step"] for name in gradients],
            fused=True,
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=rate,
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            maximize=False,
        )
        for own, moment in zip(kept, moments, strict=True) if self._offload else ():
            own.copy_(moment)
