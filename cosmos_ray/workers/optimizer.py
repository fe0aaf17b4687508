"""AdamW on fp32 master weights, with clipping and a learning rate that follows from the step."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cosmos_ray.config.training import OptimizerSettings
from cosmos_ray.errors import UserError
from cosmos_ray.parallel.sharding import whole
from cosmos_ray.protocols.batch import Metrics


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


class Optimizer:
    def __init__(
        self,
        library: nn.Module,
        multipliers: Mapping[str, float],
        settings: OptimizerSettings,
        max_steps: int,
    ) -> None:
        """It trains the parameters in `multipliers`, each at that multiple of the rate."""
        if idle := settings.idle_steps(max_steps):
            raise UserError(
                f"optimizer.cycle_steps={settings.cycle_steps} leaves a learning rate of 0 for the "
                f"last {idle} of rl.max_steps={max_steps}. Raise it, or set optimizer.min_lr_ratio."
            )
        self._settings, self._max_steps = settings, max_steps
        self._parameters = {name: library.get_parameter(name) for name in multipliers}
        groups: dict[float, list[Tensor]] = {}
        for name, parameter in self._parameters.items():
            groups.setdefault(multipliers[name], []).append(parameter)
        self._adam = torch.optim.AdamW(
            [{"params": members, "multiplier": times} for times, members in groups.items()],
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def step(self, step: int) -> Metrics:
        parameters = list(self._parameters.values())
        for parameter in parameters:
            if parameter.grad is None:  # every row was skipped: the same update as for zeros
                parameter.grad = torch.zeros_like(parameter)
        norm = whole(torch.nn.utils.get_total_norm([p.grad for p in parameters]))  # type: ignore[misc]
        rate = learning_rate(self._settings, step, self._max_steps)
        finite = math.isfinite(norm.item())
        if finite:
            if 0 < (limit := self._settings.grad_clip_norm) < norm.item():
                torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
            for group in self._adam.param_groups:
                group["lr"] = rate * group["multiplier"]
            self._adam.step()
        self.clear_gradients()
        return {
            "train/grad_norm": norm.item(),
            "train/learning_rate": rate,
            "train/skipped_update_count": float(not finite),
        }

    def clear_gradients(self) -> None:
        self._adam.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """The live state tensors by name, created if no step has run yet."""
        for parameter in self._parameters.values():
            if not self._adam.state[parameter]:
                self._adam.state[parameter] = {
                    "step": torch.zeros((), device=parameter.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        return {
            f"{name}.{key}": tensor
            for name, parameter in self._parameters.items()
            for key, tensor in self._adam.state[parameter].items()
        }
