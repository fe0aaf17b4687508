"""The thread in which `collect` runs ahead, and the rules that keep it apart from the loop's.

Trainers are called only from the loop's thread. The other roles are the collector's for as long as
it has orders. The loop reads the collector's mail in order, and only when it waits for it, so who
was quicker changes no result.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from cosmos_ray.controller.clock import Clock
from cosmos_ray.protocols.batch import Metrics

T = TypeVar("T")
_POLL_S, _PARTING_S = 0.1, 10.0


class Abandoned(BaseException):
    """The run has ended. It is no `Exception`, so that nothing tries to recover from it."""


class Collector:
    def __init__(self, clock: Clock, overlaps: bool) -> None:
        """Unless it `overlaps`, it has no thread: an order is carried out when it is taken."""
        self.overlaps, self._clock = overlaps, clock
        self._orders: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._mail: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._results: deque[Callable[[], Any]] = deque()
        self._thread = threading.Thread(target=self._work, name="collector", daemon=True)
        self._failure: BaseException | None = None
        self._open = 0  # orders whose results have not been read from the mail
        self._serving = self._closed = False

    def order(self, work: Callable[[], Any]) -> None:
        if not self.overlaps:
            self._results.append(work)
            return
        if self._thread.ident is None:
            self._thread.start()
        self._open += 1
        self._orders.put(work)

    def take(self) -> Any:
        """The result of the oldest order."""
        while self._failure or not self._results:
            self._attend()
        return self._results.popleft()()

    def finish(self, stop: threading.Event | None = None) -> bool:
        """Wait until it leaves its roles alone. False if `stop` came first."""
        while not self.is_current() and self._open and not self._serving:
            if stop and stop.is_set():
                return False
            self._attend()
        return True

    def cancel(self) -> None:
        """Drop the orders that it has not begun."""
        with suppress(queue.Empty):
            while self._orders.get_nowait():
                self._open -= 1

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def in_loop(self, work: Callable[[], T]) -> T:
        """Do `work` in the loop's thread: at once, or when that next waits for this one."""
        if not self.is_current():
            return work()
        self._mail.put(partial(self._serve, work))
        answer = self._answers.get()
        self.require_open()
        return answer

    def require_open(self) -> None:
        if self._closed:
            raise Abandoned

    def close(self) -> None:
        """Its thread ends with the call that it is in, which closing the roles cuts short."""
        self._closed = True
        self._orders.put(None)
        self._answers.put(None)

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join(_PARTING_S)

    def _work(self) -> None:
        try:
            while (work := self._orders.get()) and not self._closed:
                self._mail.put(partial(self._deliver, work(), self._clock.read()))
        except BaseException as error:  # noqa: BLE001  # the loop raises it
            self._failure = error

    def _attend(self) -> None:
        if self._failure:
            raise self._failure
        letter = None
        with self._clock.time("collect_wait"), suppress(queue.Empty):
            letter = self._mail.get(timeout=_POLL_S)
        if letter:
            letter()

    def _deliver(self, result: Any, seconds: Metrics) -> None:
        def taken() -> Any:
            self._clock.add(seconds)  # they count for the step that trains on it
            return result

        self._open -= 1
        self._results.append(taken)

    def _serve(self, work: Callable[[], Any]) -> None:
        self._serving = True
        answer = work()
        self._serving = False
        self._answers.put(answer)
