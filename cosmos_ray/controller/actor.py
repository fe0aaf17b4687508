"""The Controller actor: owns every role's actors, and runs the loop."""

import copy
import queue
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray

from cosmos_ray.cluster.actors import send_user_classes_whole
from cosmos_ray.cluster.placement import Reservation
from cosmos_ray.config.base import Device
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.loop import Loop, RunResult
from cosmos_ray.controller.plan import Plan
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.data.rows import RowSet
from cosmos_ray.data.stream import Stream
from cosmos_ray.plugins import search_in
from cosmos_ray.protocols.batch import Batch, Example

NAME_PREFIX = "controller-"
THREADS = 4  # for `run`, the driver's `poll`, and the calls of loaders and `cosmos-ray save`
News = tuple[str, Any]  # its kind and its content


class Controller:
    def __init__(self, restarts: Restarts, nodes: set[str], folders: list[str]) -> None:
        search_in(folders)
        self._nodes = nodes
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._link = Link(
            self,
            restarts,
            logged=lambda record: self._news.put(("record", record)),
            saved=lambda checkpoint, _: self._news.put(("saved", checkpoint.manifest.step)),
        )

    def __repr__(self) -> str:
        return "controller"

    def run(self, plan: Plan, device: Device, reservation: Reservation) -> RunResult:
        itself, recipe = ray.get_runtime_context().current_actor, plan.recipe

        def fetch(rows: RowSet, indices: Sequence[int]) -> list[Example]:
            return ray.get(itself.examples.remote(rows, indices))

        def load(stream: Stream, start: int, steps: int) -> Iterator[Batch]:
            workers, timeout_s = recipe.data.workers, recipe.cluster.call_timeout_s
            served = replace(stream, fetch=fetch)
            return served.prefetch(start, steps, workers, timeout_s, **reservation.anywhere())

        loop = Loop(plan, device, self._link, load)
        send_user_classes_whole()
        return loop.run(reservation.new_group)

    def examples(self, rows: RowSet, indices: Sequence[int]) -> list[Example]:
        return rows.examples(indices)

    def poll(self, stop: bool) -> tuple[list[News], Restarts]:
        """What has happened. With `stop`, the loop saves and ends after its current step."""
        if stop:
            self._link.stop.set()
        news = [self._news.get() for _ in range(self._news.qsize())]
        return news, copy.deepcopy(self._link.restarts)

    def ask_to_save(self, node: str) -> bool:
        """Whether the run uses that node, and so will save after its current step."""
        if node in self._nodes:
            self._link.save.set()
        return node in self._nodes

    def is_saving(self) -> bool:
        return self._link.save.is_set()

    def say(self, text: str) -> None:
        self._news.put(("say", text))

    def doing(self, activity: str) -> None:
        self._news.put(("doing", activity))
