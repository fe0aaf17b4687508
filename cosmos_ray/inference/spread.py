"""The generator's transformer over a replica's ranks. Only the leader samples, and draws noise."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from cosmos_ray.inference.crew import Crew
from cosmos_ray.inference.jobs import Setup
from cosmos_ray.inference.layout import Layout
from cosmos_ray.inference.settings import ModelOptions
from cosmos_ray.models.cosmos3.fast import FastFlow, Replay
from cosmos_ray.models.cosmos3.parts import Parts
from cosmos_ray.models.cosmos3.shards import Gathering, Share
from cosmos_ray.parallel.context import Context
from cosmos_ray.parallel.world import World
from cosmos_ray.protocols.flow import FlowRow


class SpreadFlow:
    """The leader's `FlowModel`. It has no weights until it adopts what it has read."""

    def __init__(self, crew: Crew, layout: Layout) -> None:
        self._crew, self._flow = crew, None
        self._place = crew.keep(_Place, crew.world, layout)

    def read(self, setup: Setup) -> Callable[[], None]:
        weights = self._crew.read(_Place.read, self._place, setup)

        def adopt() -> None:
            self._flow = None  # the cards may have no room for both
            self._flow = self._crew.keep(_RankFlow, self._place, weights, setup.settings)

        return adopt

    def read_only(self, rows: Sequence[FlowRow]) -> None:
        needed = [FlowRow(r.text, (), link=r.link) if r.link.name is None else r for r in rows]
        self._crew.call(_RankFlow.read_only, self._flow, needed)

    def condition(self, rows: Sequence[FlowRow]) -> Any:
        return self._crew.keep(_RankFlow.condition, self._flow, rows)

    def velocity(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        return self._crew.call(_RankFlow.velocity, self._flow, condition, given=(x, t))

    def shortcut(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        return self._crew.call(_RankFlow.shortcut, self._flow, condition, given=(x, t))


class _Place:
    """One rank's groups, which outlast any version of the weights."""

    def __init__(self, world: World, layout: Layout) -> None:
        self.device, self.layout, kind = world.device, layout, world.device.type
        work = init_device_mesh(kind, (layout.groups, layout.cp), mesh_dim_names=("rows", "cp"))
        self.across, self.context = work.get_group("rows"), Context(work.get_group("cp"))
        shape = layout.ranks // layout.shards, layout.shards
        self.shards = init_device_mesh(kind, shape, mesh_dim_names=("copies", "shards"))["shards"]

    def read(self, setup: Setup) -> Any:
        parts = parts_of(setup, self.device)
        if self.layout.shards > 1:
            return parts.share(self.shards.get_local_rank(), self.layout.shards, setup.watched)
        if setup.watched:
            parts.let_go_of_files([parts.transformer], setup.settings.offload != "none")
        return parts.transformer


@dataclass(frozen=True)
class _Dealt:
    whole: Replay
    own: Replay
    mine: list[int]  # the rows that this rank's group computes
    spare: bool  # it only keeps step with the others, which need its shards
    values: list[int]  # of each row's state
    frames: list[int]


class _RankFlow:
    def __init__(self, place: _Place, weights: Any, options: ModelOptions) -> None:
        gc.collect()  # the version before
        self._place, sharded = place, isinstance(weights, Share)
        graphs = options.use_cuda_graphs and place.layout.cp == 1 and not sharded
        self._flow = FastFlow(
            weights.library if sharded else weights,
            place.device,
            options.use_torch_compile,
            graphs,
            "shards" if sharded else options.offload,
            place.context,
        )
        self._run: Callable[[Callable[[], Any]], Any] = lambda work: work()
        if sharded:
            self._run = Gathering(weights, self._flow.blocks, place.shards, place.device)

    def read_only(self, rows: Sequence[FlowRow]) -> None:
        self._run(lambda: self._flow.read_only(rows))

    def condition(self, rows: Sequence[FlowRow]) -> _Dealt:
        # First all of them, so that every rank reads the same texts, and gathers the same blocks.
        whole = self._run(lambda: self._flow.condition(rows))
        lengths, across = whole.condition.lengths, self._place.across
        dealt = deal(lengths, across.size())[across.rank()]
        mine = dealt or [lengths.index(min(lengths))]
        own = whole if len(mine) == len(rows) else self._flow.condition([rows[at] for at in mine])
        values = [sum(track.clean.numel() for track in row.tracks) for row in rows]
        return _Dealt(whole, own, mine, not dealt, values, [row.frames for row in rows])

    def velocity(self, dealt: _Dealt, given: tuple[Tensor, Tensor] | None = None) -> Tensor:
        x = self._own_rows(given and given[0], dealt.values, dealt.mine)
        t = self._own_rows(given and given[1], dealt.frames, dealt.mine)
        velocity = x.new_zeros(sum(dealt.values))
        if not dealt.spare or self._place.layout.shards > 1:
            own = self._run(lambda: self._flow.velocity(x, t, dealt.own))
        if not dealt.spare:
            pieces = own.split([dealt.values[at] for at in dealt.mine])
            for at, piece in zip(dealt.mine, pieces, strict=True):
                velocity.split(dealt.values)[at].copy_(piece)
        dist.all_reduce(velocity, group=self._place.across)  # the others add zeros
        return velocity

    def shortcut(self, dealt: _Dealt, given: tuple[Tensor, Tensor] | None = None) -> Any:
        return given and self._flow.shortcut(*given, dealt.whole)

    def _own_rows(self, leaders: Tensor | None, sizes: list[int], mine: list[int]) -> Tensor:
        every = torch.empty(sum(sizes), dtype=torch.float32, device=self._place.device)
        dist.broadcast(every if leaders is None else every.copy_(leaders), 0)
        return torch.cat([every.split(sizes)[at] for at in mine])


def deal(lengths: Sequence[int], groups: int) -> list[list[int]]:
    """Each group's rows: the longest first, and each to the group that has least."""
    dealt: list[list[int]] = [[] for _ in range(groups)]
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        min(dealt, key=lambda rows: sum(lengths[row] for row in rows)).append(at)
    return [sorted(rows) for rows in dealt]


def parts_of(setup: Setup, device: torch.device) -> Parts:
    options, adapter = setup.settings, setup.adapter_of("generator")
    dtype = getattr(torch, options.precision_on(device.type))
    return Parts(setup.card, dtype, device, adapter, options.vae_tiling, options.in_fp8)
