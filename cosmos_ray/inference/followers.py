"""A replica's other ranks: actors that do as their leader does, and die with it."""

import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
import torch
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cosmos_ray.cluster.actors import cause_of_death, lost_a_peer
from cosmos_ray.config.base import Device
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.inference.crew import SOLO, Crew, T
from cosmos_ray.inference.jobs import Failure
from cosmos_ray.parallel.world import World, claim_device

_AFTERMATH_S = 2.0  # the news of a death comes later than its echo in a collective


@dataclass(frozen=True)
class Kept:
    key: int


@dataclass(frozen=True)
class Order:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keep_as: Kept | None = None
    forget: Sequence[int] = ()
    together: bool = True  # the ranks may wait for each other


class Rank:
    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self._world = World(rank, size, device, ray.util.get_node_ip_address())
        self._kept: dict[int, Any] = {0: self._world}

    @torch.no_grad()
    def obey(self, order: Order, **leaders: Any) -> Any:
        for key in order.forget:
            self._kept.pop(key, None)
        args = (self._kept[each.key] if isinstance(each, Kept) else each for each in order.args)
        result = order.function(*args, **leaders)
        if order.together and self._world.device.type == "cuda":
            torch.cuda.synchronize()  # or else NCCL would wait for a dead rank later, unwatched
        if order.keep_as is None:
            return result
        self._kept[order.keep_as.key] = result
        return None


@ray.remote(concurrency_groups={"aside": 1})
class Follower:
    def __init__(self, rank: int, size: int, device: Device, threads: int) -> None:
        self._rank = Rank(rank, size, claim_device(device, threads, 1))

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def obey(self, order: bytes) -> None:
        try:
            self._rank.obey(pickle.loads(order))
        except Exception as error:
            failure = Failure.of(error)  # the error itself may not survive the journey
            raise (UserError if failure.by_user else RunError)(failure.message) from error


class Followed(Crew):
    """Built by the actor in a placement group's first bundle. Each other one gets a follower."""

    def __init__(self, device: torch.device) -> None:
        group = ray.util.get_current_placement_group()
        self.size, self.world = group.bundle_count, Kept(0)  # type: ignore[assignment]
        self._own, self._keys, self._forgotten = Rank(0, self.size, device), count(1), deque[int]()
        self._trouble = ""
        # The leader's part runs here, so that its caller can give up on a collective.
        self._thread = ThreadPoolExecutor(1)
        self._followers = [
            Follower.options(  # type: ignore[attr-defined]
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote(rank, self.size, device.type, torch.get_num_threads())
            for rank, bundle in enumerate(group.bundle_specs)
            if rank
        ]
        nodes = [follower.node.remote().future() for follower in self._followers]
        here = self._thread.submit(ray.get_runtime_context().get_node_id)
        self._settle([here, *nodes], together=True)
        apart = any(node.result() != here.result() for node in nodes)
        address = ray.util.get_node_ip_address() if apart else None
        self.call(World.join, self.world, self._own.obey(Order(World.host, (self.world, address))))

    def call(self, function: Callable[..., T], *args: Any, **leaders: Any) -> T:
        return self._run(Order(function, args, None, self._to_forget()), leaders)

    def keep(self, function: Callable[..., Any], *args: Any) -> Kept:
        kept = self._new_key()
        self._run(Order(function, args, Kept(kept.key), self._to_forget()), {})
        return kept

    def read(self, function: Callable[..., Any], *args: Any) -> Kept:
        kept = self._new_key()
        order = Order(function, args, Kept(kept.key), together=False)
        with ThreadPoolExecutor(1) as aside:
            others = self._send(order, concurrency_group="aside")
            self._settle([aside.submit(self._own.obey, order), *others], together=False)
        return kept

    def require_whole(self) -> None:
        if self._trouble:
            raise Fault(f"its ranks are out of step after this error: {self._trouble}")

    def _new_key(self) -> Kept:
        kept = Kept(next(self._keys))
        weakref.finalize(kept, self._forgotten.append, kept.key)
        return kept

    def _to_forget(self) -> list[int]:
        return [self._forgotten.popleft() for _ in range(len(self._forgotten))]

    def _run(self, order: Order, leaders: dict[str, Any]) -> Any:
        self.require_whole()
        others = self._send(order)
        own = self._thread.submit(self._own.obey, order, **leaders)
        self._settle([own, *others], together=True)
        return own.result()

    def _send(self, order: Order, **options: Any) -> list[Future[Any]]:
        sent = cloudpickle.dumps(order)
        return [each.obey.options(**options).remote(sent).future() for each in self._followers]

    def _settle(self, calls: list[Future[Any]], together: bool) -> None:
        """A death is a Fault, since the same work may well succeed on another replica."""
        wait(calls, return_when=FIRST_EXCEPTION)
        done = wait(calls, _AFTERMATH_S if together else None).done
        failed = ((rank, call.exception()) for rank, call in enumerate(calls) if call in done)
        if not (errors := [_named(rank, error) for rank, error in failed if error]):
            return
        # A death comes first, and last what a rank raises when it misses another.
        error = min(errors, key=lambda each: (lost_a_peer(each), not isinstance(each, Fault)))
        if together:
            self._trouble = Failure.of(error).message
        raise Fault(f"a rank lost another: {error!s:.300}") if lost_a_peer(error) else error


def crew_of(size: int, device: torch.device) -> Crew:
    return SOLO if size == 1 else Followed(device)


def _named(rank: int, error: Any) -> Exception:
    if isinstance(error, RayTaskError):
        by_user = isinstance(error.cause, UserError)
        return error.cause if by_user else RunError(f"Rank {rank} of the replica: {error.cause}")
    if isinstance(error, RayError):
        return Fault(f"rank {rank} of the replica died: {cause_of_death(error)}")
    return error
