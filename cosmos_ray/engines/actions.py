"""Chunks of actions from any family of policies: plainly, or exploring as PPO and GRPO need."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cosmos_ray.errors import RunError
from cosmos_ray.models.policies.base import FlowPolicy
from cosmos_ray.models.policies.network import stacked
from cosmos_ray.protocols.batch import Fields
from cosmos_ray.protocols.flow_sde import noisy_step
from cosmos_ray.protocols.policy import Decision, Observation
from cosmos_ray.protocols.seeds import seed_for

MAX_GRAPHS = 32
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    x: Tensor
    result: Tensor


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
        rows, solver = [family.read(each) for each in observations], family.solver(len(seeds))
        condition = family.condition(stacked(rows, self._device))
        x, kick = self._noise(seeds), self._noise([seed_for(seed, "kick") for seed in seeds])
        chosen = [random.Random(seed).randrange(len(solver.times)) for seed in seeds]
        grid = [(solver.times[at], *solver.levels[at : at + 2]) for at in chosen]
        levels, before, after = x.new_tensor(grid), torch.empty_like(x), torch.empty_like(x)
        logprobs = x.new_empty(len(x))
        for index, time in enumerate(solver.times):
            velocity = family.velocity(x, x.new_full([len(x)], time), condition).float()
            moved = solver.step(index, velocity, x)
            if own := [row for row, at in enumerate(chosen) if at == index]:
                at = torch.tensor(own, device=self._device)
                law = noisy_step(x[at], velocity[at], levels[at, 1], levels[at, 2], scale)
                before[at], after[at] = x[at], law.mean + law.std * kick[at]
                logprobs[at] = family.logprob(law.log_density(after[at]))
                moved[at] = after[at]
                solver.restart(own)
            x = moved
        kept = {"x": before, "next": after, "levels": levels, "logprob": logprobs}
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
        condition, solver = family.condition(inputs), family.solver(len(x))
        for index, time in enumerate(solver.times):
            velocity = family.velocity(x, x.new_full([len(x)], time), condition)
            x = solver.step(index, velocity.float(), x)
        return x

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
