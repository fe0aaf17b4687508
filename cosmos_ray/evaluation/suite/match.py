"""Play cases outside training: start the simulators and the policy, and keep them going."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from cosmos_ray.cluster.group import Group, GroupFactory
from cosmos_ray.cluster.layout import Demand, lay_out
from cosmos_ray.cluster.runtime_env import check_runtime_env
from cosmos_ray.cluster.session import ray_session
from cosmos_ray.config.base import Device
from cosmos_ray.config.simulator import SimulatorSettings
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.evaluation.suite.player import Player
from cosmos_ray.evaluation.suite.settings import PlaySettings
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.episodes import Episode, Offer, Order, Pilot, Staging
from cosmos_ray.protocols.simulator import Case
from cosmos_ray.simulators import suite_of
from cosmos_ray.simulators.arena import Arena
from cosmos_ray.simulators.cases import (
    SIMULATOR,
    cases_of,
    demand_of,
    own_file,
    require_installed,
    staging_of,
)
from cosmos_ray.simulators.pilots import GroupPilot
from cosmos_ray.storage import checksum

POLICY = "cosmos_ray.evaluation.suite.worker:PolicyWorker"
MAX_USUAL_SIMULATORS, SIMULATOR_BYTES = 32, 2**31
_PAUSE_S = 5.0  # between two lines of progress
Stage = tuple[GroupFactory, Device, SimulatorSettings]
Venue = Callable[["Match", int], AbstractContextManager[Stage]]  # for so many episodes


@dataclass(frozen=True)
class Match:
    settings: PlaySettings
    player: Player
    progress: Progress

    @property
    def cases(self) -> list[Case]:
        own, suite = self.settings, suite_of(self.settings.simulator.name, "--suite")
        return cases_of(suite, own.tasks, own.starts, ("--tasks", "--starts"))[: own.max_samples]

    @property
    def staging(self) -> Staging:
        return staging_of(self.settings.simulator, self.player.sight)

    @property
    def identity(self) -> dict[str, Any]:
        simulator, file = self.settings.simulator, own_file(self.settings.simulator, "--suite")
        world = {"suite": simulator.name, "simulator_args": simulator.args}
        world |= {"version of the simulator's file": checksum(file)} if file else {}
        steps, seed = self.staging.max_steps, self.settings.seed
        return self.player.identity | world | {"max_steps": steps, "--seed": seed}

    def check(self) -> None:
        own_file(self.settings.simulator, "--suite")
        check_runtime_env(self.settings.simulator.runtime_env, "--runtime-env")
        self.progress.say(f"cases: {len(self.cases)}, of up to {self.staging.max_steps} steps")

    def play(
        self,
        orders: Sequence[Order],
        staging: Staging,
        begin: Callable[[Offer], Callable[[Episode], None]],
        venue: Venue,
    ) -> list[Episode]:
        """`begin` gives what takes each finished episode. Returns those that were lost."""
        if not orders:
            return []
        with venue(self, len(orders)) as (new_group, device, settings), ExitStack() as stack:
            simulators = stack.enter_context(closing(new_group("simulator", SIMULATOR)))
            policy = None
            if self.player.checkpoint:
                policy = stack.enter_context(closing(new_group("policy", POLICY)))
            self.progress.doing("starting the actors")
            built = simulators.start(staging)
            loaded = policy.start(*self.player.checkpoint, device) if policy else None  # type: ignore[misc]
            built()
            arena = Arena(simulators, settings, self.progress)
            finished = begin(arena.describe(staging.sight.fps))
            self.progress.doing("loading the policy")
            if loaded:
                loaded()
            return self._until_done(arena, policy, _Tally(orders, self.progress, finished))

    def _until_done(self, arena: Arena, policy: Group | None, tally: "_Tally") -> list[Episode]:
        pilot = GroupPilot(policy) if policy else self.player.served or Pilot()
        stalled, left = 0, len(tally.left)
        while True:
            try:
                return arena.play(
                    [*tally.left.values()], pilot, self.settings.batch_size, tally.add
                )
            except Fault as fault:
                stalled, left = stalled + 1 if left == len(tally.left) else 1, len(tally.left)
                if not policy or stalled > self.settings.cluster.max_restarts:
                    raise RunError(f"{fault} The same command goes on from here.") from None
                self.progress.say(f"warning: {fault} Replacing it.")
                for rank in fault.ranks:
                    policy.renew(rank)


class _Tally:
    def __init__(
        self, orders: Sequence[Order], progress: Progress, keep: Callable[[Episode], None]
    ) -> None:
        self.left, self._total = {order.id: order for order in orders}, len(orders)
        self._progress, self._keep, self._successes = progress, keep, 0
        self._began, self._said_at = time.monotonic(), -_PAUSE_S
        progress.say(f"playing {len(orders)} episodes")
        progress.doing(f"0/{len(orders)} episodes")

    def add(self, episode: Episode) -> None:
        self._keep(episode)
        del self.left[episode.order.id]
        self._successes += episode.last.success
        done, spent = self._total - len(self.left), time.monotonic() - self._began
        self._progress.doing(line := f"{done}/{self._total} episodes, {self._successes} succeeded")
        if spent > self._said_at + _PAUSE_S or not self.left:
            rest = f", about {spent / done * len(self.left):.0f} s to go"
            self._progress.say(f"{line}, {spent:.0f} s" + rest * (1 < done < self._total))
            self._said_at = spent


@contextmanager
def on_ray(match: Match, episodes: int) -> Iterator[Stage]:
    own, progress = match.settings, match.progress
    with ray_session(own.cluster, progress), _interrupted_by_sigterm():
        import ray

        from cosmos_ray.cluster.placement import can_grow, choose_device, reserve

        simulator, device = own.simulator, "cpu"
        if not can_grow():
            require_installed(simulator)
        if "workers" not in simulator.model_fields_set:  # one for each core that has the memory
            has = ray.cluster_resources()
            fit = min(
                has.get("CPU", 1), has.get("memory", 0) / SIMULATOR_BYTES, MAX_USUAL_SIMULATORS
            )
            count = max(min(int(fit), -(-episodes // simulator.lanes)), 1)
            simulator = simulator.model_copy(update={"workers": count})
        demands = [demand_of(simulator)]
        if match.player.checkpoint:
            device = choose_device(own.cluster, progress, "--device cuda")
            demands.append(Demand("policy", own.replicas, 0.2, device == "cuda"))
        progress.say("\n".join((layout := lay_out(demands)).describe()))
        with reserve(layout, own.cluster) as reservation:
            try:
                reservation.wait(progress, threading.Event())
            except UserError as error:
                raise UserError(f"{error} Here those are --simulators and --replicas.") from None
            yield reservation.new_group, device, simulator  # type: ignore[misc]


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """After `ray.init`, whose own handler would print a stack and write nothing."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield
