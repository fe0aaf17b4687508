"""Roles in the processes of a running torch world: rank 0 leads, and the others do as it does."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from ray import cloudpickle

from cosmos_ray.cluster.group import Arguments, Group, LocalGroup, Member
from cosmos_ray.errors import RunError
from cosmos_ray.protocols.batch import Handle

_LEADER_TIMEOUT = timedelta(hours=24)  # the others wait while it checks the data, or exports
_groups: dict[str, LocalGroup] = {}  # this process's part of each role


class Ranks:
    def __init__(self, member: Member) -> None:
        self.member, self._broken = member, False
        self._channel = dist.new_group(backend="gloo", timeout=_LEADER_TIMEOUT)

    def each(self, function: Callable[..., Any], arguments: Arguments) -> list[Any]:
        """On rank 0: `function(member, *args)` on every rank, and the results."""
        if self._broken:  # the others may be in the middle of a collective
            raise RunError("A rank has failed.")
        self._broken = True
        results = self._obey(self._receive([(function, args) for args in arguments]))
        self._broken = False
        return results

    def follow(self) -> None:
        """On the other ranks, until rank 0 dismisses them."""
        while order := self._receive(None):
            self._obey(order)

    def dismiss(self) -> None:
        self._receive([None] * self.member.size)

    def _receive(self, orders: Sequence[Any] | None) -> Any:
        own: list[Any] = [None]
        sent = None if orders is None else [cloudpickle.dumps(order) for order in orders]
        dist.scatter_object_list(own, sent, src=0, group=self._channel)
        return cloudpickle.loads(own[0])

    def _obey(self, order: Any) -> list[Any]:
        function, args = order
        results: list[Any] = [None] * self.member.size * (self.member.rank == 0)
        dist.gather_object(function(self.member, *args), results or None, 0, self._channel)
        return results


class RankGroup(Group):
    """A role with one worker on each rank."""

    def __init__(self, ranks: Ranks, role: str, worker_class: str) -> None:
        self.size = ranks.member.size
        self._ranks, self._role, self._worker_class = ranks, role, worker_class

    def start(self, *args: Any) -> Callable[[], object]:
        self._ranks.each(_start, [(self._role, self._worker_class, args)] * self.size)
        return lambda: None

    def call(self, method: str, arguments: Arguments) -> list[Any]:
        return self._ranks.each(_use, [(self._role, "call", method, a) for a in arguments])

    def produce(self, method: str, arguments: Arguments) -> list[tuple[Any, Handle]]:
        return self._ranks.each(_use, [(self._role, "produce", method, a) for a in arguments])

    def discard(self, ranks: Iterable[int]) -> None:
        raise RunError(f"The {self._role} cannot be replaced within a running world.")

    def renew(self, rank: int) -> None:
        self.discard([rank])

    async def ask(
        self, rank: int, method: str, args: tuple[Any, ...], timeout_s: float | None = None
    ) -> tuple[Any, Handle]:
        raise RunError(f"The {self._role}'s ranks only work together.")

    def close(self) -> None:
        """The workers end with their processes."""


def _start(member: Member, role: str, worker_class: str, args: tuple[Any, ...]) -> None:
    _groups[role] = LocalGroup(worker_class, member)
    _groups[role].start(*args)


def _use(_: Member, role: str, how: str, method: str, args: tuple[Any, ...]) -> Any:
    return getattr(_groups[role], how)(method, [args])[0]
