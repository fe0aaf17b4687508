"""Cosmos3 for sampling alone: remembered keys, compiled blocks, CUDA graphs and offload."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cosmos_ray.models.cosmos3.model import Condition, Cosmos3Flow, Known
from cosmos_ray.models.cosmos3.offload import offload
from cosmos_ray.models.cosmos3.towers import Tower
from cosmos_ray.models.fp8 import quantize, require_fp8
from cosmos_ray.parallel.context import ALONE, Context
from cosmos_ray.protocols.flow import FlowRow

Offload = Literal["none", "text", "layers", "shards"]  # shards: the caller places the blocks

GRAPH_TOKENS = 4096  # with more, the card is slower than Python, and a graph only costs memory


@dataclass
class Replay:
    condition: Condition
    warm: bool = False
    recorded: tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Tensor] | None = None


class FastFlow:
    """Takes `library` on the host, and moves to `device` only what it needs there."""

    def __init__(
        self,
        library: Any,
        device: torch.device,
        compiled: bool,
        graphs: bool,
        away: Offload,
        context: Context = ALONE,
    ) -> None:
        self._flow, self._known = Cosmos3Flow(library, context), dict[Any, Any]()
        self.blocks = [*self._flow.text.blocks, *self._flow.generator.blocks]
        self._graphs = graphs and device.type == "cuda" and away != "layers"
        if device.type != "cuda":
            return
        for name, module in library.named_children():
            if name not in ("layers", "embed_tokens", "lm_head"):
                module.to(device)
        for parameter in library.parameters(recurse=False):
            parameter.data = parameter.data.to(device)
        towers = {self._flow.text: away != "none", self._flow.generator: away == "layers"}
        for tower, on_host in towers.items():
            if compiled:
                tower.compile()
            if away == "shards":
                continue
            if on_host:
                offload(tower, device, pinned=tower is self._flow.generator)
            else:
                nn.ModuleList(tower.blocks).to(device)

    @torch.no_grad()
    def read_only(self, rows: Sequence[FlowRow]) -> None:
        """Read the texts that are new, and the finished chunks. Keep only what the rest need."""
        self._keep(rows)
        finished = [row for row in rows if row.link.name is not None]
        self._known |= self._flow.remember(finished, self._read(rows))
        self._keep([row for row in rows if row.link.name is None])

    def condition(self, rows: Sequence[FlowRow]) -> Replay:
        return Replay(self._flow.condition(rows, self._read(rows)))

    def velocity(self, x: Tensor, t: Tensor, replay: Replay) -> Tensor:
        if not (self._graphs and replay.warm and _is_worth_a_graph(replay.condition)):
            replay.warm = True  # nothing may be compiled or planned while a graph records
            return self._flow.velocity(x, t, replay.condition)
        if replay.recorded is None:
            graph, state, time = torch.cuda.CUDAGraph(), x.clone(), t.clone()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                velocity = self._flow.velocity(state, time, replay.condition)
            replay.recorded = graph, state, time, velocity
        graph, state, time, velocity = replay.recorded
        state.copy_(x)
        time.copy_(t)
        graph.replay()
        return velocity.clone()

    def shortcut(self, x: Tensor, t: Tensor, replay: Replay) -> Tensor:
        return self._flow.shortcut(x, t, replay.condition)

    def _read(self, rows: Sequence[FlowRow]) -> Known:
        self._known |= self._flow.read(row.text for row in rows if row.text not in self._known)
        return self._known

    def _keep(self, rows: Sequence[FlowRow]) -> None:
        needed = {each for row in rows for each in (row.text, *row.link.past)}
        self._known = {each: keys for each, keys in self._known.items() if each in needed}


def in_fp8(library: Any, device: torch.device, key: str) -> None:
    """The generator's blocks, which every step runs. The text is read once, and exactly."""
    require_fp8(device, key)
    quantize(library, Tower(library.layers, text=False).blocks, device)


def _is_worth_a_graph(condition: Condition) -> bool:
    """Each chunk of a video would need its own, for a few steps."""
    chunks = any(row.link.past for row in condition.rows)
    return sum(condition.lengths) <= GRAPH_TOKENS and not chunks
