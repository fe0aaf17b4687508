"""A group of workers of one role, and its in-process form."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cosmos_ray.plugins import load_object
from cosmos_ray.protocols.batch import Handle, Inline

Arguments = Sequence[tuple[Any, ...]]  # one tuple for each rank


@dataclass(frozen=True)
class Member:
    """A worker's place in its group."""

    rank: int = 0
    size: int = 1
    on_node: int = 1  # how many of the group share this worker's machine
    address: str = "127.0.0.1"  # where the other nodes reach that machine
    spread: bool = False  # it may share a process group with another role, on another machine


class Group(Protocol):
    size: int

    def start(self, *args: Any) -> Callable[[], object]:
        """Begin building each rank's `worker_class(member, *args)`; the result waits for them."""

    def discard(self, ranks: Iterable[int]) -> None:
        """End these workers. `start` then builds new ones, and leaves the others as they are."""

    def call(self, method: str, arguments: Arguments) -> list[Any]: ...

    def produce(self, method: str, arguments: Arguments) -> list[tuple[Any, Handle]]:
        """Call a method that returns (summary, payload), without fetching the payloads."""

    async def ask(
        self, rank: int, method: str, args: tuple[Any, ...], timeout_s: float | None = None
    ) -> tuple[Any, Handle]:
        """As `produce`, of one worker, while others do something else."""

    def renew(self, rank: int) -> None:
        """Replace one worker. Its next call waits until it is built."""

    def close(self) -> None: ...

    def on_all(self, method: str, *args: Any) -> list[Any]:
        return self.call(method, [args] * self.size)

    def produce_all(self, method: str, *args: Any) -> list[tuple[Any, Handle]]:
        return self.produce(method, [args] * self.size)


GroupFactory = Callable[[str, str], Group]  # from a role's name and its worker class


class LocalGroup(Group):
    """One worker in the caller's process."""

    size = 1

    def __init__(self, worker_class: str, member: Member | None = None) -> None:
        self._worker_class, self._member = worker_class, member or Member()
        self.worker: Any = None
        self._busy = threading.RLock()  # a collector may be in a call when the run ends

    def start(self, *args: Any) -> Callable[[], object]:
        self._args = args
        self.worker = load_object(self._worker_class, "worker")(self._member, *args)
        return lambda: None

    def discard(self, ranks: Iterable[int]) -> None:
        self.close()

    def call(self, method: str, arguments: Arguments) -> list[Any]:
        with self._busy:
            return [getattr(self.worker, method)(*args) for args in arguments]

    def produce(self, method: str, arguments: Arguments) -> list[tuple[Any, Handle]]:
        return [(summary, Inline(payload)) for summary, payload in self.call(method, arguments)]

    async def ask(
        self, rank: int, method: str, args: tuple[Any, ...], timeout_s: float | None = None
    ) -> tuple[Any, Handle]:
        return self.produce(method, [args])[0]

    def renew(self, rank: int) -> None:
        self.close()
        self.start(*self._args)

    def close(self) -> None:
        with self._busy:
            if self.worker is not None:
                self.worker.close()
