"""A group of workers as named Ray actors."""

import asyncio
import re
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import (
    GetTimeoutError,
    ObjectLostError,
    RayError,
    RayTaskError,
    RuntimeEnvSetupError,
)
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cosmos_ray.cluster.group import Arguments, Group, Member
from cosmos_ray.cluster.layout import Slot
from cosmos_ray.cluster.runtime_env import import_failure
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.plugins import load_object, loaded_files, search_in, user_folders
from cosmos_ray.protocols.batch import Batch, Handle, Payload

_NO_BARS = {"TQDM_DISABLE": "1"}  # in the driver's log, each redraw would be a line
# glibc otherwise returns every large tensor to the kernel, and pays page faults to get it back.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_LOST_PEER = re.compile(r"gloo/transport|Dist(Backend|Network|Store)Error|ncclRemoteError")
_AFTERMATH_S = 3.0  # after a failure, for the news of its cause and of other deaths to arrive


@dataclass(frozen=True)
class Stored:
    """A handle to a payload in Ray's object store."""

    ids: frozenset[int]
    reference: Any

    def get(self) -> Payload:
        return ray.get(self.reference)


class Worker:
    """The actor: a thin shell around a plain worker, imported only once the GPU is assigned."""

    def __init__(self, label: str, folders: list[str]) -> None:
        search_in(folders)
        self._label = label
        self._worker: Any = None

    def __repr__(self) -> str:
        return self._label

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def start(self, worker_class: str, member: Member, args: tuple[Any, ...]) -> None:
        member = replace(member, address=ray.util.get_node_ip_address())
        self._worker = load_object(worker_class, "worker")(member, *args)

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self._worker, method)(*args)

    def produce(self, method: str, args: tuple[Any, ...]) -> tuple[Any, Payload]:
        summary, payload = self.call(method, args)
        return (summary, frozenset(payload)), payload


class ActorGroup(Group):
    def __init__(
        self,
        role: str,
        worker_class: str,
        slots: Sequence[Slot],
        reservation: PlacementGroup,
        timeout_s: float,
        spread: bool = False,
    ) -> None:
        self.size, self._spread = len(slots), spread
        self._role, self._worker_class, self._timeout_s = role, worker_class, timeout_s
        self._slots, self._reservation = slots, reservation
        # The dashboard lists actors by their class.
        self._class = ray.remote(type(role.title(), (Worker,), {}))
        self._actors = [self._new_actor(rank) for rank in range(self.size)]
        self._starts: dict[int, Any] = {}
        self._broken = self._closed = False
        self.called_at = time.monotonic()

    def start(self, *args: Any) -> Callable[[], object]:
        self._args = args
        if python := self._slots[0].runtime_env.get("py_executable"):
            self._require_python(python)
        nodes = self._wait("start", [actor.node.remote() for actor in self._actors])
        for rank in set(range(self.size)) - self._starts.keys():
            member = Member(rank, self.size, nodes.count(nodes[rank]), spread=self._spread)
            self._starts[rank] = self._actors[rank].start.remote(self._worker_class, member, args)
        return lambda: self._wait("start", [self._starts[rank] for rank in range(self.size)])

    def discard(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            ray.kill(self._actors[rank])
            self._actors[rank] = self._new_actor(rank)
            self._starts.pop(rank, None)
        self._broken = False

    def call(self, method: str, arguments: Arguments) -> list[Any]:
        calls = zip(self._actors, _packed_once(arguments), strict=True)
        return self._wait(method, [actor.call.remote(method, args) for actor, args in calls])

    def produce(self, method: str, arguments: Arguments) -> list[tuple[Any, Handle]]:
        pairs = [
            actor.produce.options(num_returns=2).remote(method, args)
            for actor, args in zip(self._actors, _packed_once(arguments), strict=True)
        ]
        summaries = self._wait(method, [summary for summary, _ in pairs])
        return [
            (summary, Stored(ids, payload))
            for (summary, ids), (_, payload) in zip(summaries, pairs, strict=True)
        ]

    async def ask(
        self, rank: int, method: str, args: tuple[Any, ...], timeout_s: float | None = None
    ) -> tuple[Any, Handle]:
        summary, payload = self._actors[rank].produce.options(num_returns=2).remote(method, args)
        self.called_at, limit = time.monotonic(), timeout_s or self._timeout_s
        who, answer = f"{self._role} rank {rank}, in `{method}`,", asyncio.ensure_future(summary)
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())  # told below
        try:
            if not (await asyncio.wait([answer], timeout=limit))[0]:
                raise Fault(f"{who} did not answer within {limit:g} s.")
            result, ids = fetch_result(summary, who) if answer.exception() else answer.result()
        except Fault as fault:
            if self._closed:  # by another thread: nothing is to be replaced
                raise RunError(f"The {self._role} group is closed.") from None
            raise Fault(str(fault), self._role, [rank]) from None
        return result, Stored(ids, payload)

    def renew(self, rank: int) -> None:
        self.discard([rank])
        member = Member(rank, self.size)
        self._starts[rank] = self._actors[rank].start.remote(self._worker_class, member, self._args)

    def close(self) -> None:
        self._closed = True
        for actor in self._actors:
            ray.kill(actor)

    def _require_python(self, python: str) -> None:
        """Ray would try for ever to start an actor with one that does not work."""
        there = PlacementGroupSchedulingStrategy(self._reservation, self._slots[0].bundle)
        check = ray.remote(import_failure).options(num_cpus=0, scheduling_strategy=there)
        module = self._worker_class.partition(":")[0]
        if why := fetch_result(check.remote(python, module), self._role, self._timeout_s):
            raise UserError(
                f"{self._role}.runtime_env: {python} cannot run the actors: {why}. It needs the "
                "cluster's Ray and minor version of Python, NumPy, xxhash and cosmos_ray."
            )

    def _new_actor(self, rank: int) -> Any:
        slot = self._slots[rank]
        variables = _NO_BARS | ({} if slot.gpus else _KEEP_FREED_MEMORY)
        variables |= slot.runtime_env.get("env_vars", {})
        return self._class.options(
            name=f"{self._role}-{rank}-{uuid.uuid4().hex[:8]}",
            num_cpus=slot.cpus,
            num_gpus=slot.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._reservation, slot.bundle),
            runtime_env=slot.runtime_env | {"env_vars": variables},
        ).remote(f"{self._role} {rank}", user_folders())

    def _wait(self, method: str, references: list[Any]) -> list[Any]:
        """Raise soon after a failure: the other ranks may be waiting for that one for ever."""
        if self._broken:
            raise RunError(f"The {self._role} group has failed.")
        self._broken = True  # until every rank has answered
        self.called_at = time.monotonic()
        deadline, pending = self.called_at + self._timeout_s, references
        rank_of = {reference: rank for rank, reference in enumerate(references)}
        results: dict[int, Any] = {}
        deaths: dict[int, str] = {}
        echoes: dict[int, str] = {}
        while pending:
            ready, pending = ray.wait(pending, timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                break
            rank = rank_of[ready[0]]
            who = f"{self._role} rank {rank}, in `{method}`,"
            try:
                results[rank] = fetch_result(ready[0], who)
            except Fault as fault:
                deaths[rank] = str(fault)
            except RunError as error:
                if not deaths and not lost_a_peer(error):
                    raise
                reason = str(error).strip().splitlines()[-1]
                echoes[rank] = f"{who} lost another rank: {reason:.300}"
            if rank not in results:
                deadline = min(deadline, time.monotonic() + _AFTERMATH_S)
        if failed := deaths or echoes:  # as one fault, however many ranks a node took with it
            first, *others = failed
            more = f" Rank {', '.join(map(str, sorted(others)))} failed too." if others else ""
            raise Fault(failed[first] + more, self._role, sorted(failed))
        if pending:
            raise self._late(method, [rank_of[each] for each in pending])
        self._broken = False
        return [results[rank] for rank in range(len(references))]

    def _late(self, method: str, ranks: list[int]) -> Fault:
        return Fault(
            f"{self._role} rank {', '.join(map(str, ranks))} did not finish `{method}` within "
            f"cluster.call_timeout_s={self._timeout_s:g}.",
            self._role,
            ranks,
        )


def _packed_once(arguments: Arguments) -> Sequence[Any]:
    """A batch that all ranks get grows with their number, so it must not be packed for each."""
    first = arguments[0]
    shared = len(arguments) > 1 and all(args is first for args in arguments)
    if shared and any(isinstance(each, Batch) for each in first):
        return [ray.put(first)] * len(arguments)  # Ray hands each worker the value
    return arguments


def send_user_classes_whole() -> None:
    """Then a recipe or an objective that a user's file defines can reach the actors."""
    for module in loaded_files():
        ray.cloudpickle.register_pickle_by_value(module)


def fetch_result(reference: Any, who: str, timeout_s: float | None = None) -> Any:
    """`ray.get`, with our own errors unwrapped and all others attributed to `who`."""
    try:
        return ray.get(reference, timeout=timeout_s)
    except RayTaskError as error:
        if isinstance(error.cause, UserError | RunError):
            raise error.cause from None
        if isinstance(error.cause, ObjectLostError):
            raise Fault(f"{who} lost data with the node that held it.") from None
        raise RunError(f"{who} failed: {error}") from None
    except RuntimeEnvSetupError as error:
        raise UserError(f"{who} has no runtime_env: {str(error).strip()[-1000:]}") from None
    except GetTimeoutError:
        raise Fault(f"{who} did not answer within {timeout_s:g} s.") from None
    except RayError as error:
        raise Fault(f"{who} died: {cause_of_death(error)}") from None


def lost_a_peer(error: Exception) -> bool:
    """Whether it is what a rank raises when another one has gone."""
    return bool(_LOST_PEER.search(str(error)))


def cause_of_death(error: Exception) -> str:
    """Ray's account, without its list of ids and its guesses."""
    lines = [line for line in str(error).splitlines() if line and not line.startswith("\t")]
    if "SYSTEM_ERROR" in str(error):
        return "its process was killed, perhaps for lack of memory, or crashed."
    return f"{' '.join(lines[1:] or lines):.500}"
