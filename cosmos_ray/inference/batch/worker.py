"""One replica's work on batches of jobs. A sample that fails takes no other with it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from cosmos_ray.errors import Fault
from cosmos_ray.inference import memory
from cosmos_ray.inference.batch.records import Record
from cosmos_ray.inference.batch.stage import Guard, Stage
from cosmos_ray.inference.followers import crew_of
from cosmos_ray.inference.jobs import Failure, Job, Outcome, Shift
from cosmos_ray.inference.layout import Layout
from cosmos_ray.progress import Progress, first_and_more

_TELLING_S = 1.0  # between reports of steps, each of which waits for the driver's node


class Worker:
    def __init__(self, shift: Shift, device: torch.device, progress: Progress) -> None:
        self._settings, self._device, self._progress = shift.setup.settings, device, progress
        self._timings: dict[str, list[float]] = defaultdict(list)
        self._told_at, self._made_by = 0.0, shift.setup.describe(shift.tower, device.type)
        progress.doing(f"loading the {shift.tower} of {shift.setup.card.source.path}")
        self._guard = Guard(shift.setup, device)
        self._crew = crew_of(shift.layout.ranks, device)
        self.stage = self._load(shift)
        self.on_step: Callable[[int, int], None] = lambda done, steps: None

    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        with ExitStack() as stack:
            ready = {}
            for record in [stack.enter_context(closing(Record(job))) for job in jobs]:
                self._progress.doing(f"{record.job.label}: reading")
                if isinstance(prepared := _tried(self._prepare, record), Failure):
                    yield record.fail(prepared)
                else:
                    ready[record] = prepared
            for record, result in self._results(ready):
                self._progress.doing(f"{record.job.label}: saving")
                if not isinstance(result, Failure):
                    result = _tried(self.stage.finish, record, ready[record], result)
                outcome = record.fail(result) if isinstance(result, Failure) else result
                timings, self._timings = dict(self._timings), defaultdict(list)
                yield replace(outcome, timings=timings)

    def _load(self, shift: Shift) -> Stage:
        setup, device = shift.setup, self._device
        if shift.tower == "reasoner":
            from cosmos_ray.inference.batch.reasoning import Reasoning

            return Reasoning(setup, device, self._guard, shift.largest_batch, self._crew)
        from cosmos_ray.inference.batch.generating import Generating
        from cosmos_ray.inference.spread import SpreadFlow

        layout = self._fitted(shift)
        spread = SpreadFlow(self._crew, layout) if layout.ranks > 1 else None
        return Generating(setup, device, self._guard, spread)

    def _fitted(self, shift: Shift) -> Layout:
        """With the weights sharded or not, if that was left open."""
        if self._device.type != "cuda":
            return replace(shift.layout, shards=shift.layout.shards or 1)
        free = self._crew.call(_claim_memory, self._settings.gpu_memory_gib)
        asked = shift.setup.card, self._settings, shift.loads, free, shift.layout
        self._progress.say(memory.report(*asked))
        return memory.fitted(*asked)

    def _prepare(self, record: Record) -> Any:
        record.notes["made_by"] = self._made_by
        files, sample = record.begin(), record.job.sample
        for text in (sample.prompt, sample.system_prompt):
            self._guard.text(record.verdicts, text, "prompt")
        return self.stage.prepare(record, files)

    def _results(self, ready: dict[Record, Any]) -> Iterator[tuple[Record, Any]]:
        """Together, and if that fails, one by one."""
        results = _tried(self._compute, ready) if ready else []
        if not isinstance(results, Failure):
            yield from zip(ready, results, strict=True)
            return
        if len(ready) == 1:
            yield next(iter(ready)), results
        self._crew.require_whole()  # first, as the card may be waiting for another rank
        require_usable(self._device, results)
        for record in ready if len(ready) > 1 else ():
            yield from self._results({record: ready[record]})

    def _compute(self, ready: dict[Record, Any]) -> list[Any]:
        first, settings = next(iter(ready)), self._settings
        label = first_and_more([record.job.label for record in ready])

        def once() -> list[Any]:
            self._progress.doing(f"{label}: starting")
            return self.stage.compute(list(ready.values()), on_step)

        def on_step(done: int, steps: int) -> None:
            self.on_step(done, steps)
            if time.monotonic() > self._told_at + _TELLING_S:
                self._told_at = time.monotonic()
                self._progress.doing(f"{label}: step {done} of {steps}")

        for _ in range(settings.warmup):
            once()
        for _ in range(settings.num_iterations):
            began, results = time.perf_counter(), once()
            for timer, seconds in {
                "batch": time.perf_counter() - began,
                **self.stage.timings,
            }.items():
                self._timings[timer].append(seconds)
        if settings.profile:
            with torch.profiler.profile() as profile:
                once()
            with first.writing("profile.json", listed=False) as file:
                profile.export_chrome_trace(str(file))
        return results


def _claim_memory(gib: float | None) -> int:
    """The bytes that this rank may use."""
    free, total = torch.cuda.mem_get_info()
    if gib is None:
        return free
    torch.cuda.set_per_process_memory_fraction(memory.allocatable(gib, total))
    return min(free, int(gib * memory.GIB))


def require_usable(device: torch.device, after: Failure) -> None:
    if device.type == "cuda" and _tried(torch.cuda.synchronize):
        raise Fault(f"its GPU is unusable after this error: {after.message}")


def _tried(function: Any, *arguments: Any) -> Any:
    """A Failure keeps no frames, and so none of the memory that ran out."""
    try:
        return function(*arguments)
    except Fault:
        raise
    except Exception as error:  # noqa: BLE001
        return Failure.of(error)
