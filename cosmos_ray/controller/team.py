"""All the roles of a run: what they reserve, starting them side by side, and weight publishing."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from cosmos_ray.cluster.group import GroupFactory
from cosmos_ray.cluster.layout import Demand, Layout, lay_out
from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.clock import Clock
from cosmos_ray.controller.collector import Collector
from cosmos_ray.controller.episode_role import PolicyRolloutRole, SimulatorRole
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.robot import rules_of
from cosmos_ray.controller.roles import (
    EngineRole,
    FlowRolloutRole,
    RewardRole,
    Role,
    RolloutRole,
    Stage,
    TrainerRole,
)
from cosmos_ray.data.stream import Stream
from cosmos_ray.errors import Fault, UserError
from cosmos_ray.protocols.batch import Batch
from cosmos_ray.protocols.episodes import Sight
from cosmos_ray.protocols.roles import (
    EngineSpec,
    FlowRolloutSpec,
    PolicyRolloutSpec,
    RewardSpec,
    RoleSpec,
    RolloutSpec,
    SimulatorSpec,
    TrainerSpec,
)
from cosmos_ray.simulators.cases import SIMULATOR, demand_of, sight_of, staging_of

R = TypeVar("R", bound=Role)
DATA_CPUS = 0.1  # kept free for each of Ray Data's actors


def layout_of(specs: Mapping[str, RoleSpec], device: Device, loaders: int = 0) -> Layout:
    demands = []
    for name, spec in specs.items():
        workers = spec.settings.workers
        if workers is None and isinstance(spec, EngineSpec):
            workers = specs[spec.source].settings.workers
        if isinstance(spec, RolloutSpec):
            spec.settings.engine_on(device)
        if isinstance(spec, RewardSpec) and spec.settings.gpu and device == "cpu":
            raise UserError("reward.gpu=true, but the run is on the CPU: see cluster.device.")
        if isinstance(spec, SimulatorSpec):
            demands.append(demand_of(spec.settings))
            continue
        on_gpu = device == "cuda" and (not isinstance(spec, RewardSpec) or spec.settings.gpu)
        demand = Demand(name, workers or 1, spec.settings.cpus, on_gpu)
        ways = spec.settings.tensor_parallel_size if isinstance(spec, RolloutSpec) else 1
        if demand.workers % ways:
            raise UserError(
                f"{name}.workers={demand.workers} counts GPUs, so set it to a multiple of "
                f"{name}.tensor_parallel_size={ways}."
            )
        if isinstance(spec, EngineSpec) and spec.settings.placement == "separate":
            demand = replace(demand, separate=True, together=ways)
        demands.append(demand)
    return lay_out(demands + [Demand("data", loaders, DATA_CPUS, on_gpu=False)] * bool(loaders))


class Team:
    """Inside `with`, the `Roles` that an algorithm is given."""

    def __init__(
        self, specs: Mapping[str, RoleSpec], recipe: Recipe, stream: Stream, link: Link
    ) -> None:
        self.clock = Clock()
        self.collector = Collector(self.clock, overlaps=recipe.staleness > 0)
        self._specs, self._recipe, self._stream, self._link = specs, recipe, stream, link
        self._progress = link.progress
        self._arguments: dict[str, tuple[Any, ...]] = {}  # that each role's workers are built from
        self._roles: dict[str, Role] = {}
        self._litter: list[Path] = []
        self._version = 0  # of the trainers' weights
        self._collecting_with: dict[EngineRole, str | None] = {}  # the set that `collect` asked for
        self._computing: TrainerRole | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.collector.close()
        for role in self._roles.values():
            role.group.close()
        self.collector.join()
        for engines in self._all(EngineRole):
            engines.delivery.reset()
        for path in self._litter:
            path.unlink(missing_ok=True)

    def start(self, new_group: GroupFactory, device: Device) -> None:
        self._progress.doing("starting the actors")
        self._arguments = {name: self._add(name, new_group, device) for name in self._specs}
        started = {name: self._roles[name].group.start(*a) for name, a in self._arguments.items()}
        for trainer in self._all(TrainerRole):
            self._progress.doing(
                f"loading the {trainer.name}" + " and compiling" * (device != "cpu")
            )
            started.pop(trainer.name)()
            if trainer in self.learners():
                self._progress.say(f"{trainer.name}: {trainer.on_all('summary')[0]}")
            self._meet(trainer)
        for name, wait in started.items():
            self._progress.doing(f"starting the {name} workers")
            wait()
            self._meet(self._roles[name])
        for world in self._all(SimulatorRole):
            world.arena.describe(self._arguments[world.name][0].sight.fps)
        for role in self._roles.values():
            self._share_cores(role)

    def trainer(self, name: str = "trainer") -> TrainerRole:
        return self._named(name, TrainerRole)

    def rollout(self, name: str = "rollout") -> RolloutRole:
        return self._named(name, RolloutRole)

    def flow_rollout(self, name: str = "rollout") -> FlowRolloutRole:
        return self._named(name, FlowRolloutRole)

    def policy_rollout(self, name: str = "rollout") -> PolicyRolloutRole:
        return self._named(name, PolicyRolloutRole)

    def reward(self, name: str = "reward") -> RewardRole:
        return self._named(name, RewardRole)

    def spare_rows(self, count: int, seed: int) -> Batch:
        self.collector.finish()  # an encoder serves one thread at a time
        return self._stream.spare(count, seed)

    def learners(self) -> list[TrainerRole]:
        """The roles with state to save. Frozen ones are rebuilt from their starting weights."""
        return [
            self.trainer(name)
            for name, spec in self._specs.items()
            if isinstance(spec, TrainerSpec) and spec.optimizer
        ]

    def rest_engines(self) -> None:
        """Hand the shared cards to the trainers."""
        for rollout in self._all(RolloutRole):
            if rollout.held and self._takes_turns(rollout):
                with self.clock.time("engine_sleep"):
                    rollout.redoing(partial(rollout.on_all, "sleep"))
                rollout.held = None

    def publish(self, version: int) -> None:
        """Wake the token engines with the current weights, unless they are collecting ahead.

        Those, and all other engines, get weights when they are about to sample.
        """
        self._version = version
        for rollout in () if self.collector.overlaps else self._all(RolloutRole):
            self._sync(rollout)

    def refresh_engines(self) -> None:
        """Before orders to the collector, which would have to wait for the trainers' next pause."""
        for role, wanted in self._collecting_with.items():
            role.wanted = wanted
            if role.held != (self._version, wanted):
                self._sync(role)

    def _take_turn(self, role: Role) -> None:
        """Roles share their cards, so whichever computes gets the free memory of the others."""
        if isinstance(role, TrainerRole):
            self.rest_engines()
            self._hand_over(role)
        elif isinstance(role, EngineRole):
            version = self._version
            if self.collector.is_current():  # it goes on with the version that the engines hold
                if role.held and role in self._collecting_with:
                    version = role.held[0]
                self._collecting_with[role] = role.wanted
            if role.held != (version, role.wanted):
                self.collector.in_loop(partial(self._sync, role))
            elif self._takes_turns(role):
                self._hand_over(None)

    def _takes_turns(self, engines: EngineRole) -> bool:
        return not self.collector.overlaps and not engines.separate

    def _sync(self, engines: EngineRole) -> None:
        with self.clock.time("weight_sync"):
            if self._takes_turns(engines):
                self._hand_over(None)
            engines.receive_weights(self.trainer(engines.source), self._version)

    def _share_cores(self, role: Role) -> None:
        """By default each role counts on all the cores, since they take turns."""
        if self.collector.overlaps and isinstance(role, TrainerRole | EngineRole):
            spec = self._specs[role.name]
            assert isinstance(spec, TrainerSpec | EngineSpec)
            if spec.settings.threads is None:
                role.on_all("halve_threads")

    def _hand_over(self, trainer: TrainerRole | None) -> None:
        if (last := self._computing) and last is not trainer:
            last.redoing(partial(last.on_all, "rest"))
        self._computing = trainer

    def _meet(self, role: Role) -> None:
        """Have the new ranks that work as one find each other, and build their model."""
        sharded = isinstance(role, TrainerRole)
        if sharded or role.span > 1:
            hosts = role.on_all("host_rendezvous")[:: role.span]
            self._litter += [Path(each.file) for each in hosts if each and each.file]
            by_rank = [(each,) for each in hosts for _ in range(role.span)]
            role.group.call("load" if sharded else "join", by_rank)

    def _rebuild(self, role: Role, fault: Fault) -> None:
        """A split model's ranks only work together, so all of them are replaced."""
        self._progress.doing(f"replacing the {role.name}")
        lost = {rank // role.span for rank in fault.ranks}
        role.group.discard(rank for rank in range(role.group.size) if rank // role.span in lost)
        role.group.start(*self._arguments[role.name])()
        self._meet(role)
        if isinstance(role, EngineRole):
            role.held = None  # a new one has no weights yet
            role.delivery.reset()
        self._share_cores(role)

    def _add(self, name: str, new_group: GroupFactory, device: Device) -> tuple[Any, ...]:
        """Create a role's group, and return what its workers are built from."""
        spec, recipe = self._specs[name], self._recipe
        learns = isinstance(spec, TrainerSpec) and spec.optimizer
        rebuild = None if learns else self._rebuild
        limit = recipe.cluster.call_timeout_s
        stage = Stage(self.clock, self._link, self.collector, limit, self._take_turn, rebuild)
        if isinstance(spec, TrainerSpec):
            group = new_group(name, "cosmos_ray.workers.trainer:TrainerWorker")
            self._roles[name] = TrainerRole(name, group, stage)
            return spec, device, recipe.rl.max_steps
        if isinstance(spec, RolloutSpec):
            group = new_group(name, "cosmos_ray.workers.rollout:RolloutWorker")
            self._roles[name] = RolloutRole(name, group, stage, spec)
            return spec, self._specs[spec.source], device
        if isinstance(spec, FlowRolloutSpec):
            group = new_group(name, "cosmos_ray.workers.flow_rollout:FlowRolloutWorker")
            self._roles[name] = FlowRolloutRole(name, group, stage, spec)
            return spec, self._specs[spec.source], device
        if isinstance(spec, SimulatorSpec):
            self._roles[name] = SimulatorRole(name, new_group(name, SIMULATOR), stage, spec)
            rules = rules_of(recipe)
            return (staging_of(spec.settings, sight_of(rules) if rules else Sight()),)
        if isinstance(spec, PolicyRolloutSpec):
            group = new_group(name, "cosmos_ray.workers.policy_rollout:PolicyRolloutWorker")
            world = self._named(spec.world, SimulatorRole)
            self._roles[name] = PolicyRolloutRole(name, group, stage, spec, world)
            return spec, self._specs[spec.source], device
        group = new_group(name, "cosmos_ray.workers.reward:RewardWorker")
        self._roles[name] = RewardRole(name, group, stage, spec.transcripts)
        return spec, recipe.rl.max_steps

    def _all(self, kind: type[R]) -> list[R]:
        return [role for role in self._roles.values() if isinstance(role, kind)]

    def _named(self, name: str, kind: type[R]) -> R:
        role = self._roles[name]
        assert isinstance(role, kind), f"{name} is a {type(role).__name__}"
        return role
