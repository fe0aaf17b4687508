"""Chunks of actions from any family of policies: plainly, or exploring as PPO and GRPO need."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cosmos_ray.engines.flow import FlowJob, sample
from cosmos_ray.errors import RunError
from cosmos_ray.models.policies.base import FlowPolicy
from cosmos_ray.models.policies.network import stacked
from cosmos_ray.protocols.batch import Fields
from cosmos_ray.protocols.flow import FlowRow, Track
from cosmos_ray.protocols.flow_sde import noisy_step
from cosmos_ray.protocols.policy import Decision, Observation
from cosmos_ray.protocols.schedule import Schedule
from cosmos_ray.protocols.seeds import seed_for

MAX_GRAPHS = 32
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    x: Tensor
    result: Tensor


class _Stack:
    """A batch as one row of a `FlowModel`, so that a step costs the same few operations for all."""

    def __init__(self, family: FlowPolicy, condition: Any, noise: Tensor) -> None:
        self._family, self._condition, self._noise = family, condition, noise

    def sampled(self, schedule: Schedule) -> Tensor:
        start = self._noise.flatten()
        row = FlowRow((), (Track("action", start[:, None], (True,), fps=0),))
        ((x,),) = sample(self, [FlowJob(row, schedule, torch.Generator(), start=start)])
        return x.view_as(self._noise)

    def condition(self, rows: Sequence[FlowRow]) -> Any:
        return self._condition

    def velocity(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        x = x.view_as(self._noise)
        return self._family.velocity(x, t.repeat(len(x)), condition).float().flatten()

    def shortcut(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        raise NotImplementedError("a policy has no step cache")


class _Exploring(Schedule):
    """The family's steps, of which each row takes one at random. `kept` tells of that one."""

    def __init__(self, family: FlowPolicy, seeds: list[int], kick: Tensor, scale: float) -> None:
        self._family, self._kick, self._scale = family, kick, scale
        self._plain = family.schedule(len(seeds))
        super().__init__(self._plain.sigmas, self._plain.timesteps)
        self._chosen = [random.Random(seed).randrange(len(self.timesteps)) for seed in seeds]
        grid = [(self.timesteps[at] / 1000, *self.sigmas[at : at + 2]) for at in self._chosen]
        self.kept = {name: torch.empty_like(kick) for name in ("x", "next")}
        self.kept |= {"levels": kick.new_tensor(grid), "logprob": kick.new_empty(len(kick))}

    def step(self, index: int, velocity: Tensor, x: Tensor, noise: torch.Generator) -> Tensor:
        moved, kept = self._plain.step(index, velocity, x, noise), self.kept
        if own := [row for row, at in enumerate(self._chosen) if at == index]:
            at = torch.tensor(own, device=x.device)
            x, velocity = (each.view_as(self._kick)[at] for each in (x, velocity))
            _, level, after = kept["levels"][at].T
            law = noisy_step(x, velocity, level, after, self._scale)
            drawn = moved.view_as(self._kick)[at] = law.mean + law.std * self._kick[at]
            kept["x"][at], kept["next"][at] = x, drawn
            kept["logprob"][at] = self._family.logprob(law.log_density(drawn))
            self._plain.restart(own)
        return moved


class ActionSampler:
    """A `Policy`. With `graphs`, each shape of batch is recorded once on a card, and replayed."""

    def __init__(self, family: FlowPolicy, graphs: bool = False) -> None:
        self._family, self._device = family, family.device
        self._replays = graphs and family.graphable and family.device.type == "cuda"
        self._graphs: OrderedDict[object, _Graph] = OrderedDict()
        self._pool = torch.cuda.graph_pool_handle() if self._replays else None

    @torch.no_grad()
    def act(self, observations: Sequence[Observation]) -> list[Decision]:
        inputs = stacked([self._family.read(each) for each in observations], self._device)
        x = self._noise([each.seed for each in observations])
        return self._decisions(
            self._replayed(inputs, x) if self._replays else self._flow(inputs, x)
        )

    @torch.no_grad()
    def explore(
        self, observations: Sequence[Observation], scale: float
    ) -> tuple[list[Decision], list[Fields]]:
        """With one random step in each flow, and the fields that let a trainer retake it."""
        family, seeds = self._family, [each.seed for each in observations]
        rows = [family.read(each) for each in observations]
        condition = family.condition(stacked(rows, self._device))
        x, kick = self._noise(seeds), self._noise([seed_for(seed, "kick") for seed in seeds])
        schedule = _Exploring(family, seeds, kick, scale)
        x, kept = _Stack(family, condition, x).sampled(schedule), schedule.kept
        if hasattr(family.library, "value_head"):
            kept["value"] = family.value(condition)
        arrays = {name: each.cpu().numpy() for name, each in kept.items()}
        fields = [
            {"inputs": row} | {name: each[at] for name, each in arrays.items()}
            for at, row in enumerate(rows)
        ]
        return self._decisions(x), fields

    def _noise(self, seeds: Sequence[int]) -> Tensor:
        return torch.stack([self._family.noise(seed) for seed in seeds]).to(self._device)

    def _flow(self, inputs: Tensors, x: Tensor) -> Tensor:
        family = self._family
        return _Stack(family, family.condition(inputs), x).sampled(family.schedule(len(x)))

    def _replayed(self, inputs: Tensors, x: Tensor) -> Tensor:
        shapes = tuple((name, each.shape) for name, each in inputs.items())
        if (known := self._graphs.pop(shapes, None)) is None:
            self._flow(inputs, x)  # nothing may be loaded or planned while a graph records
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                known = _Graph(graph, inputs, x, self._flow(inputs, x))
        self._graphs[shapes] = known
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        for name, tensor in inputs.items():
            known.inputs[name].copy_(tensor)
        known.x.copy_(x)
        known.graph.replay()
        return known.result

    def _decisions(self, x: Tensor) -> list[Decision]:
        if not (actions := self._family.actions(x).cpu()).isfinite().all():
            raise RunError("The policy's actions are NaN or infinite.")
        return [Decision(chunk) for chunk in self._family.finished(actions).numpy()]
