"""Reward functions and models, through the very worker that training uses."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from cosmos_ray.protocols.batch import Batch, Inline, Row
from cosmos_ray.protocols.roles import RewardSpec
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.messages import Score
from cosmos_ray.serving.models.base import Model, Seat, Ticket
from cosmos_ray.workers.reward import RewardWorker


class RewardModel(Model):
    def __init__(self, served: Served, seat: Seat) -> None:
        self.served, self._on_gpu = served, seat.gpus > 0
        self._worker = self._load(served)

    def choose(self, waiting: Sequence[Ticket]) -> list[Ticket]:
        return list(waiting[:1])

    def work(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            ticket.start(self.served.version, 1)
            with ticket.alone():
                ticket.finish(self._score(ticket.request))

    def read(self, served: Served) -> Callable[[], None]:
        worker = self._load(served)  # its process lives as long as the thread that reads

        def adopt() -> None:
            self._worker.close()
            self._worker = worker

        return adopt

    def _load(self, served: Served) -> RewardWorker:
        settings = served.entry.scoring.model_copy(update={"gpu": self._on_gpu})
        return RewardWorker(None, RewardSpec(settings, served.rewards), 0)

    def _score(self, asked: Score) -> list[float | None]:
        """Neighbours with one prompt and row are a group."""
        rows, fields = list[Row](), {}
        runs = itertools.groupby(
            asked.completions, lambda each: (each[0].prompt, each[0].reference, each[0].columns)
        )
        for group, (_, members) in enumerate(runs):
            for member, (example, text, ids) in enumerate(members):
                fields[len(rows)] = {"example": example, "text": text, "token_ids": np.array(ids)}
                rows.append(Row(len(rows), group, member))
        self._worker.max_steps = asked.max_steps
        scored = self._worker.score(Batch(tuple(rows), (Inline(fields),)), asked.step, set())
        return [None if math.isnan(reward := scored[row.id].reward) else reward for row in rows]
