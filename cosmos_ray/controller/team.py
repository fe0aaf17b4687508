"""All the roles of a run: what they reserve, starting them side by side, and weight publishing."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from cosmos_ray.cluster.group import GroupFactory
from cosmos_ray.cluster.layout import Demand, Layout, lay_out
from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.episode_role import PolicyRolloutRole, SimulatorRole
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.robot import rules_of
from cosmos_ray.controller.roles import (
    Clock,
    FlowRolloutRole,
    FollowerRole,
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
        demands.append(Demand(name, workers or 1, spec.settings.cpus, on_gpu))
    return lay_out(demands + [Demand("data", loaders, DATA_CPUS, on_gpu=False)] * bool(loaders))


class Team:
    """Inside `with`, the `Roles` that an algorithm is given."""

    def __init__(
        self, specs: Mapping[str, RoleSpec], recipe: Recipe, stream: Stream, link: Link
    ) -> None:
        self.clock = Clock()
        self._specs, self._recipe, self._stream, self._link = specs, recipe, stream, link
        self._progress = link.progress
        self._arguments: dict[str, tuple[Any, ...]] = {}  # that each role's workers are built from
        self._roles: dict[str, Role] = {}
        self._litter: list[Path] = []
        self._version, self._engines_awake = 0, True
        self._computing: TrainerRole | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for role in self._roles.values():
            role.group.close()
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
            self._load(trainer)
        for name, wait in started.items():
            self._progress.doing(f"starting the {name} workers")
            wait()
        for world in self._all(SimulatorRole):
            world.arena.describe(self._arguments[world.name][0].sight.fps)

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
        for rollout in self._all(RolloutRole) if self._engines_awake else ():
            with self.clock.time("engine_sleep"):
                rollout.redoing(partial(rollout.on_all, "sleep"))
        self._engines_awake = False

    def publish(self, version: int) -> None:
        """Wake the engines with the current weights."""
        for name, spec in self._specs.items():
            if isinstance(spec, RolloutSpec):
                with self.clock.time("weight_sync"):
                    self._hand_over(None)
                    self.rollout(name).receive_weights(self.trainer(spec.source), version)
        self._version, self._engines_awake = version, True

    def _take_turn(self, role: Role) -> None:
        """Roles share their cards, so whichever computes gets the free memory of the others."""
        if isinstance(role, TrainerRole):
            self.rest_engines()
            self._hand_over(role)
        elif isinstance(role, RolloutRole) and not self._engines_awake:
            self.publish(self._version)
        elif isinstance(role, FollowerRole):
            with self.clock.time("weight_sync"):
                self._hand_over(None)
                role.catch_up(self.trainer(role.source), self._version)

    def _hand_over(self, trainer: TrainerRole | None) -> None:
        if (last := self._computing) and last is not trainer:
            last.redoing(partial(last.on_all, "rest"))
        self._computing = trainer

    def _load(self, trainer: TrainerRole) -> None:
        rendezvous = trainer.on_all("host_rendezvous")[0]
        if rendezvous.file:
            self._litter.append(Path(rendezvous.file))
        trainer.on_all("load", rendezvous)

    def _rebuild(self, role: Role, fault: Fault) -> None:
        """A sharded model's ranks only work together, so all of them are replaced."""
        self._progress.doing(f"replacing the {role.name}")
        sharded = isinstance(role, TrainerRole)
        role.group.discard(range(role.group.size) if sharded else fault.ranks)
        role.group.start(*self._arguments[role.name])()
        if isinstance(role, TrainerRole):
            self._load(role)
        elif isinstance(role, RolloutRole):
            self._engines_awake = False  # a new one has no weights yet
        elif isinstance(role, FollowerRole):
            role.held = None

    def _add(self, name: str, new_group: GroupFactory, device: Device) -> tuple[Any, ...]:
        """Create a role's group, and return what its workers are built from."""
        spec, recipe = self._specs[name], self._recipe
        learns = isinstance(spec, TrainerSpec) and spec.optimizer
        stage = Stage(self.clock, self._link, self._take_turn, None if learns else self._rebuild)
        if isinstance(spec, TrainerSpec):
            group = new_group(name, "cosmos_ray.workers.trainer:TrainerWorker")
            self._roles[name] = TrainerRole(name, group, stage)
            return spec, device, recipe.rl.max_steps
        if isinstance(spec, RolloutSpec):
            group = new_group(name, "cosmos_ray.workers.rollout:RolloutWorker")
            self._roles[name] = RolloutRole(name, group, stage)
            return spec, self._specs[spec.source], device
        if isinstance(spec, FlowRolloutSpec):
            group = new_group(name, "cosmos_ray.workers.flow_rollout:FlowRolloutWorker")
            self._roles[name] = FlowRolloutRole(name, group, stage, spec.source)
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
