"""The one flow sampler. All guidance branches of all samples share each forward pass."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from cosmos_ray.engines.step_cache import Caching, StepCache
from cosmos_ray.protocols.flow import FlowModel, FlowRow, flat
from cosmos_ray.protocols.schedule import Schedule

T = TypeVar("T")


@dataclass(frozen=True)
class Guide:
    """Pushes the velocity away from that of `row`: the same tracks, with less to go by."""

    row: FlowRow
    scale: float
    interval: tuple[float, float] | None = None  # of timesteps, ends included

    def applies(self, timestep: float) -> bool:
        low, high = self.interval or (timestep, timestep)
        return self.scale != 1 and low <= timestep <= high


@dataclass(frozen=True)
class FlowJob:
    row: FlowRow
    schedule: Schedule
    noise: torch.Generator
    guides: tuple[Guide, ...] = ()  # each acts on the result of those before it
    normalize: bool = False  # guidance may turn the velocity, but not lengthen it
    caching: Caching | None = None
    finished: tuple[FlowRow, ...] = ()  # chunks that its rows see, and the model has yet to read
    place: tuple[int, int] = (0, 1)  # which of its video's chunks it is, and of how many
    start: Tensor | None = None  # its first state, where that is not drawn from `noise`
    trail: list[Tensor] | None = None  # to be given the state that each step begins at

    @property
    def active_guides(self) -> list[Guide]:
        return [guide for guide in self.guides if any(map(guide.applies, self.schedule.timesteps))]

    @property
    def rows(self) -> list[FlowRow]:
        return [self.row, *(guide.row for guide in self.active_guides), *self.finished]


def complete(
    tasks: Sequence[Generator[FlowJob, list[Tensor], T]],
    sample_all: Callable[[list[FlowJob]], list[list[Tensor]]],
) -> list[T]:
    """A task yields each job that it needs sampled, and is sent the latents. So all can batch."""
    waiting, results = {task: next(task) for task in tasks}, {}
    while waiting:
        for task, latents in zip(list(waiting), sample_all(list(waiting.values())), strict=True):
            try:
                waiting[task] = task.send(latents)
            except StopIteration as done:
                results[task] = done.value
                del waiting[task]
    return [results[task] for task in tasks]


@torch.no_grad()
def sample(
    model: FlowModel, jobs: Sequence[FlowJob], on_step: Callable[[int, int], None] | None = None
) -> list[list[Tensor]]:
    """The latents of each job's tracks. Jobs may differ in everything, even in their steps."""
    paths = [_Path(job) for job in jobs]
    condition = lru_cache(4)(model.condition)

    def predict(function: Callable[..., Tensor], asked: Sequence[_Path]) -> dict[FlowRow, Tensor]:
        if not (path_of := {row: path for path in asked for row in path.branches}):
            return {}
        x = torch.cat([path.x for path in path_of.values()])
        t = torch.cat([path.times for path in path_of.values()])
        predicted = function(x, t, condition(tuple(path_of)))
        sizes = [len(path.x) for path in path_of.values()]
        return dict(zip(path_of, predicted.split(sizes), strict=True))

    steps = max(len(job.schedule.timesteps) for job in jobs)
    chunk, chunks = (max(each) for each in zip(*(job.place for job in jobs), strict=True))
    for step in range(steps):
        moving = [path for path in paths if step < len(path.job.schedule.timesteps)]
        velocities = predict(model.velocity, [path for path in moving if path.begin(step)])
        shortcuts = predict(model.shortcut, [path for path in moving if path.cache])
        for path in moving:
            path.advance(step, velocities, shortcuts)
        if on_step:
            on_step(chunk * steps + step + 1, chunks * steps)
    return [path.job.row.split(path.x) for path in paths]


class _Path:
    """One sample on its way from noise."""

    def __init__(self, job: FlowJob) -> None:
        self.job, tracks = job, job.row.tracks
        self._free, self._clean = flat([t.free() for t in tracks]), flat([t.clean for t in tracks])
        start = flat([t.noise(job.noise) for t in tracks]) if job.start is None else job.start
        self.x = torch.where(self._free, start, self._clean)
        self.cache = None
        if job.caching and tracks[0].kind == "vision" and any(tracks[0].noisy):
            self.cache = StepCache(job.caching, len(job.schedule.timesteps))

    def begin(self, step: int) -> bool:
        """Whether this step needs the model's blocks."""
        job, timestep = self.job, self.job.schedule.timesteps[step]
        self._guides = [guide for guide in job.guides if guide.applies(timestep)]
        self.branches = [job.row, *(guide.row for guide in self._guides)]
        self.times = self.x.new_full((job.row.frames,), timestep / 1000)
        if self.cache is None:
            return True
        video = job.row.split(self.x)[0]
        return not self.cache.skips(step, job.schedule.sigmas[step], video, self.branches)

    def advance(
        self, step: int, velocities: dict[FlowRow, Tensor], shortcuts: dict[FlowRow, Tensor]
    ) -> None:
        for row in self.branches:
            if self.cache and row in velocities:
                self.cache.keep(row, step, velocities[row] - shortcuts[row])
            elif self.cache:
                velocities[row] = shortcuts[row] + self.cache.estimate(row, step)
        velocity = plain = velocities[self.job.row]
        for guide in self._guides:
            velocity = velocities[guide.row] + guide.scale * (velocity - velocities[guide.row])
        if self.job.normalize and self._guides:
            velocity = velocity * (plain.norm() / (velocity.norm() + 1e-8)).clamp(max=1)
        if self.job.trail is not None:
            self.job.trail.append(self.x)
        moved = self.job.schedule.step(step, velocity, self.x, self.job.noise)
        self.x = torch.where(self._free, moved, self._clean)
