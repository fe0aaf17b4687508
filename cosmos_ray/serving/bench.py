"""One replica's queue, the thread that works it off, and the one that watches for new versions."""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from cosmos_ray.config.base import Device
from cosmos_ray.inference.jobs import Failure
from cosmos_ray.inference.layout import ONE_RANK, Layout
from cosmos_ray.plugins import load_object, search_in
from cosmos_ray.serving.catalog import Served, describe
from cosmos_ray.serving.models.base import Model, Seat, Ticket, log
from cosmos_ray.serving.settings import Endpoint

_MODELS = {
    "generate": "cosmos_ray.serving.models.generator:GeneratorModel",
    "chat": "cosmos_ray.serving.models.chat:ChatModel",
    "policy": "cosmos_ray.serving.models.policy:PolicyModel",
    "reward": "cosmos_ray.serving.models.reward:RewardModel",
}
_EXPORT_WAIT_S = 600.0
_LAST_WORDS_S = 1.0  # for a request that broke the replica to hear why, and not be sent again


@dataclass(frozen=True)
class Post:
    """One endpoint of one model, and what each of its replicas is given."""

    served: Served
    endpoint: Endpoint
    device: Device = "cpu"
    gpus: float = 0.0
    sharing: int = 1  # replicas that may share a node's cores
    stuck_timeout_s: float | None = None
    code_folders: tuple[str, ...] = ()
    layout: Layout = ONE_RANK

    @property
    def batch(self) -> int:
        entry = self.served.entry
        asked = entry.user_config.max_batch_size or (entry.setup and entry.setup.max_num_seqs)
        return asked or (64 if self.endpoint == "chat" else 16)


class Bench:
    def __init__(self, post: Post, on_swap: Callable[[], None] = lambda: None) -> None:
        """Returns once the model is loaded."""
        self._post, self._on_swap = post, on_swap
        self._changed = threading.Condition()
        self._waiting: list[Ticket] = []
        self._swap: tuple[Served, Callable[[], None]] | None = None
        self._refused: str | None = None
        self._stirred, self._armed_at = False, 0.0
        self._closed = threading.Event()
        loaded: Future[Model] = Future()
        threading.Thread(target=self._run, args=[loaded], daemon=True).start()
        self.model = loaded.result()
        if post.served.entry.watch:
            threading.Thread(target=self._watch, daemon=True).start()

    def put(self, ticket: Ticket) -> None:
        with self._changed:
            self._waiting.append(ticket)
            self._waiting.sort(key=lambda each: each.since)
            self._changed.notify()

    def withdraw(self, ticket: Ticket) -> bool:
        """False if its work has begun."""
        with self._changed, contextlib.suppress(ValueError):
            self._waiting.remove(ticket)
            return True
        return False

    def drop(self, ticket: Ticket) -> None:
        ticket.dropped = True
        self.withdraw(ticket)
        self._stir()

    def close(self) -> None:
        self._closed.set()
        self._stir()

    def say(self, text: str) -> None:
        print(text, flush=True)

    def doing(self, activity: str) -> None:
        """A replica that is silent for too long prints where it is, and dies."""
        if (
            limit := self._post.stuck_timeout_s
        ) and time.monotonic() > self._armed_at + limit / 100:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(limit, exit=True, file=2)

    def _rest(self) -> None:
        if self._armed_at:
            self._armed_at = 0.0
            faulthandler.cancel_dump_traceback_later()

    def _stir(self) -> None:
        with self._changed:
            self._stirred = True
            self._changed.notify()

    def _run(self, loaded: "Future[Model]") -> None:
        try:
            self._armed_at = float("inf")  # a download may take any time
            model = self._load()
            self._armed_at = 0.0
        except BaseException as error:  # noqa: BLE001
            loaded.set_exception(error)
            return
        loaded.set_result(model)
        try:
            while not self._closed.is_set():
                tickets = self._next(model)
                self.doing("working")
                if self._swap and not (model.busy or tickets):
                    self._adopt(model, *self._swap)
                model.work(tickets)
        except BaseException as error:  # noqa: BLE001
            log.error(f"This replica ends, and its requests go to another.\n{_trace(error)}")
            time.sleep(_LAST_WORDS_S)
            os._exit(1)

    def _load(self) -> Model:
        post, served, device = self._post, self._post.served, None
        search_in(post.code_folders)
        deadline = time.monotonic() + _EXPORT_WAIT_S
        while (version := served.version_now()) is None and time.monotonic() < deadline:
            time.sleep(0.5)
        if version != served.version:
            served = describe(served.name, served.entry)
        if post.endpoint != "reward":  # whose own processes may need no torch
            from cosmos_ray.parallel.world import claim_device

            device = claim_device(post.device, None, post.sharing * post.layout.ranks)
        kind: Any = load_object(_MODELS[post.endpoint], "endpoints")
        return kind(served, Seat(device, post.gpus, post.batch, self, post.layout))  # type: ignore[arg-type]

    def _next(self, model: Model) -> list[Ticket]:
        """None while a new version waits for what is under way."""
        with self._changed:
            if not (model.busy or self._waiting):
                self._rest()
                self._changed.wait_for(lambda: self._waiting or self._stirred)
            self._stirred = False
            if self._swap or not self._waiting:
                return []
            chosen = model.choose(self._waiting)
            patience = model.served.entry.user_config.batch_wait_timeout_s * model.lingers
            while patience and len(self._waiting) == (count := len(chosen)) < self._post.batch:
                if not self._changed.wait_for(lambda: len(self._waiting) != count, patience):
                    break
                chosen = model.choose(self._waiting)
            self._waiting = [ticket for ticket in self._waiting if ticket not in chosen]
            return chosen

    def _adopt(self, model: Model, served: Served, adopt: Callable[[], None]) -> None:
        try:
            adopt()
        except Exception as error:
            if not model.keeps_its_version:
                raise
            self._refuse(served.version, error)
        else:
            model.served = served
            self.say(f"{served.name} now serves version {served.version}.")
            self._on_swap()
        self._swap = None

    def _refuse(self, version: str | None, error: Exception) -> None:
        current = self.model.served
        if not isinstance(error, OSError):  # a store may answer next time
            self._refused = version
        log.warning(
            f"{current.name} stays at version {current.version}: {Failure.of(error).message}"
        )

    def _watch(self) -> None:
        """A version is read once two looks agree on it, and used if it stood still meanwhile."""
        seen: str | None = None
        while not self._closed.wait(self.model.served.entry.watch_interval_s):
            if self._swap:
                continue
            current = self.model.served
            try:
                before, seen = seen, current.version_now()
                if seen == before and seen not in (None, current.version, self._refused):
                    self._read(describe(current.name, current.entry))
            except Exception as error:  # noqa: BLE001
                self._refuse(seen, error)

    def _read(self, served: Served) -> None:
        if (adopt := self.model.read(served)) and served.version_now() == served.version:
            self._swap = served, adopt
            self._stir()


def _trace(error: BaseException) -> str:
    return Failure.of(error).stack_trace if isinstance(error, Exception) else repr(error)
