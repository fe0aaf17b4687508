"""Reward functions and models, through the very worker that training uses."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cosmos_ray.errors import UserError
from cosmos_ray.media import read_image
from cosmos_ray.protocols.batch import Batch, Example, Fields, Inline, Row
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
        runs = itertools.groupby((_fields(*sample) for sample in asked.samples), _group_of)
        for group, (_, members) in enumerate(runs):
            for member, sample in enumerate(members):
                fields[len(rows)] = sample
                rows.append(Row(len(rows), group, member))
        self._worker.max_steps = asked.max_steps
        scored = self._worker.score(Batch(tuple(rows), (Inline(fields),)), asked.step, set())
        return [None if math.isnan(reward := scored[row.id].reward) else reward for row in rows]


def _fields(example: Example, content: str | list[bytes], detail: Any) -> Fields:
    if isinstance(content, str):
        return {"example": example, "text": content, "token_ids": np.array(detail)}
    frames = [read_image({"type": "image", "data": data}, example.origin) for data in content]
    if len({frame.size for frame in frames}) > 1:
        raise UserError(f"{example.origin}: its frames differ in size.")
    return {"example": example, "frames": np.array(frames), "fps": detail}


def _group_of(sample: Fields) -> tuple[Any, ...]:
    example = sample["example"]
    return example.prompt, example.reference, example.columns, sample.get("fps")
