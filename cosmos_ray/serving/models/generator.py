"""Samples, through the very worker that `generate` uses."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from cosmos_ray.inference import memory
from cosmos_ray.inference.batch.generating import Generating
from cosmos_ray.inference.batch.records import RESULT
from cosmos_ray.inference.batch.worker import Worker
from cosmos_ray.inference.jobs import Job, Outcome, Shift
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.messages import Made, Step
from cosmos_ray.serving.models.base import Model, Seat, Ticket, unpacked

BATCH_TOKENS = 16384  # with more, the card is full, and a batch only delays its first sample
_TEXT_TOKENS_FOR_ONE = 8  # a text is read once, and then only takes memory
_ONE_PICTURE = memory.Load(tokens=2048, text_tokens=2048, pixels=2**20, frames=1)


class _Abandoned(BaseException):
    """Passes the worker's handlers, which would try the samples again one by one."""


class GeneratorModel(Model):
    lingers = True

    def __init__(self, served: Served, seat: Seat) -> None:
        self.served, self._batch, self._room = served, seat.batch, BATCH_TOKENS * seat.layout.ranks
        shift = Shift(served.setup, "generator", seat.batch, (_ONE_PICTURE,), (), seat.layout)
        self._worker = Worker(shift, seat.device, seat.progress)

    def choose(self, waiting: Sequence[Ticket]) -> list[Ticket]:
        """The oldest, and those that take as many steps and fit beside it."""
        chosen, room = list[Ticket](), self.served.setup.settings.max_model_len or self._room
        for ticket in waiting:
            sample = ticket.request.sample
            load = memory.load_of([sample])
            tokens = load.tokens + load.text_tokens // _TEXT_TOKENS_FOR_ONE
            alike = sample.num_steps == waiting[0].request.sample.num_steps
            if not chosen or (alike and tokens <= room and len(chosen) < self._batch):
                chosen.append(ticket)
                room -= tokens
        return chosen

    def work(self, tickets: Sequence[Ticket]) -> None:
        def on_step(done: int, steps: int) -> None:
            if all(ticket.dropped for ticket in tickets):
                raise _Abandoned
            for ticket in tickets:
                ticket.tell(Step(done, steps))

        self._worker.on_step = on_step
        with ExitStack() as stack, suppress(_Abandoned):
            jobs = {}
            for ticket in tickets:
                ticket.start(self.served.version, len(tickets))
                with ticket.alone():
                    folder, files = stack.enter_context(unpacked(order := ticket.request))
                    sample = order.sample.reading(files)
                    sample = sample.model_copy(update={"output_dir": str(folder)})
                    jobs[folder.name] = ticket, Job(sample, folder.name, upsampled=order.upsampled)
            for outcome in self._worker.run([job for _, job in jobs.values()]):
                ticket, job = jobs[outcome.label]
                with ticket.alone():
                    _deliver(ticket, Path(job.sample.output_dir), outcome)

    def read(self, served: Served) -> Callable[[], None]:
        return cast(Generating, self._worker.stage).read(served.setup)


def _deliver(ticket: Ticket, folder: Path, outcome: Outcome) -> None:
    if failure := outcome.failure:
        ticket.fail(replace(failure, message=failure.message.replace(f"{folder}/inputs/", "")))
        return
    (output,) = json.loads((folder / RESULT).read_bytes())["outputs"]
    files = {file.name: file.read_bytes() for file in map(Path, output["files"])}
    ticket.finish(Made(output["content"], files))
