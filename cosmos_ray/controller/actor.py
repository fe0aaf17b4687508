"""The Controller actor: owns every role's actors, and runs the loop."""

import copy
import queue
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray

from cosmos_ray.cluster.actors import ActorGroup, send_user_classes_whole
from cosmos_ray.cluster.placement import Reservation
from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.loop import Loop, RunResult
from cosmos_ray.controller.plan import Plan
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.data.rows import RowSet
from cosmos_ray.data.stream import Stream
from cosmos_ray.errors import Fault
from cosmos_ray.plugins import search_in
from cosmos_ray.protocols.batch import Batch, Example

NAME_PREFIX = "controller-"
THREADS = 4  # for `run`, the driver's `poll`, and the calls of loaders and `cosmos-ray save`
News = tuple[str, Any]  # its kind and its content


class Controller:
    def __init__(
        self, settings: ClusterSettings, restarts: Restarts, nodes: set[str], folders: list[str]
    ) -> None:
        search_in(folders)
        self._settings, self._nodes = settings, nodes
        self._groups: list[ActorGroup] = []
        self._activity, self._active_at = "starting", time.monotonic()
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
            if not workers:
                return stream.read(start, steps)
            served = replace(stream, fetch=fetch)
            return served.prefetch(start, steps, workers, timeout_s, **reservation.anywhere())

        def new_group(role: str, worker_class: str) -> ActorGroup:
            self._groups.append(group := reservation.new_group(role, worker_class))
            return group

        loop = Loop(plan, device, self._link, load)
        send_user_classes_whole()
        return loop.run(new_group)

    def examples(self, rows: RowSet, indices: Sequence[int]) -> list[Example]:
        return rows.examples(indices)

    def poll(self, stop: bool) -> tuple[list[News], Restarts]:
        """What has happened. With `stop`, the loop saves and ends after its current step."""
        if stop:
            self._link.stop.set()
        self._require_movement()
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
        self._active_at = time.monotonic()
        self._news.put(("say", text))

    def doing(self, activity: str) -> None:
        self._activity, self._active_at = activity, time.monotonic()
        self._news.put(("doing", activity))

    def _require_movement(self) -> None:
        """Calls and S3 have their own deadlines. This one is for callbacks and algorithms."""
        moved_at = max([self._active_at, *(group.called_at for group in self._groups)])
        limit = self._settings.call_timeout_s + self._settings.storage_timeout_s
        if time.monotonic() > moved_at + limit:
            raise Fault(
                f"the controller has stood still since `{self._activity}`, for {limit:g} s: "
                "cluster.call_timeout_s and cluster.storage_timeout_s together."
            )
