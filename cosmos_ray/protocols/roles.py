"""The roles that an algorithm asks for, and what it may ask of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.generator import FlowRolloutSettings, FlowSampling
from cosmos_ray.config.policy import PolicyRolloutSettings
from cosmos_ray.config.regime import Regime
from cosmos_ray.config.robot import PolicyOverrides
from cosmos_ray.config.sampling import RewardSettings, RewardTerm, RolloutSettings, Sampling
from cosmos_ray.config.sections import ModelSettings, Recipe
from cosmos_ray.config.simulator import SimulatorSettings
from cosmos_ray.config.training import AdapterSettings, OptimizerSettings, TrainerSettings
from cosmos_ray.protocols.batch import Batch, Fields, Metrics, Row
from cosmos_ray.protocols.episodes import Episode, Order

if TYPE_CHECKING:  # it imports torch, which each of many reward actors would hold for nothing
    from cosmos_ray.protocols.model import Objective, Probe

LIVE, EMA, START = "live", "ema", "start"  # sets of trained weights; an algorithm may name more
GroupFunction = Callable[[Sequence[Row], Sequence[Fields]], Sequence[Row]]


@dataclass(frozen=True)
class TrainerSpec:
    """A sharded model: a policy or a critic, or without an optimizer a reference or a teacher."""

    model: ModelSettings
    settings: TrainerSettings
    optimizer: OptimizerSettings | None = None
    adapters: AdapterSettings = field(default_factory=AdapterSettings)
    seed: int = 0  # of new weights
    value_head: bool = False
    # Where the rows come in the tokens of another model: that model, and how prompts are written.
    foreign: tuple[ModelSettings, DataSettings] | None = None
    # Of the trained weights, to `blend` into. An export takes EMA's; START is not saved.
    copies: tuple[str, ...] = ()
    reinit: tuple[str, ...] = ()  # patterns of the trained weights that start afresh
    robot: PolicyOverrides | None = None  # the conventions, if it is a robot's policy
    value_lr: float | None = None  # of a value head that trains beside a policy
    section: str = "rl"  # that has its optimizer's keys, for messages
    regime: Regime | None = None  # how a generator is to sample, if training changes that

    @classmethod
    def policy(cls, recipe: Recipe) -> TrainerSpec:
        rl = recipe.rl
        return cls(recipe.model, recipe.trainer, rl.optimizer, rl.adapters, rl.seed)

    @classmethod
    def reference(cls, recipe: Recipe) -> TrainerSpec:
        """The policy as it started. A new adapter changes nothing at first, so it needs none."""
        saved = AdapterSettings(path=recipe.rl.adapters.path)
        return cls(recipe.model, recipe.trainer, adapters=saved)


@dataclass(frozen=True)
class RolloutSpec:
    """Engines that sample from the weights of the role `source`."""

    settings: RolloutSettings
    completions_per_step: int
    source: str = "trainer"


@dataclass(frozen=True)
class FlowRolloutSpec:
    """Engines that make pictures with the role `source`'s weights, or with a copy of them."""

    settings: FlowRolloutSettings
    source: str = "trainer"


@dataclass(frozen=True)
class SimulatorSpec:
    settings: SimulatorSettings


@dataclass(frozen=True)
class PolicyRolloutSpec:
    """Engines that act with the role `source`'s weights, in a role `world` listed before them."""

    settings: PolicyRolloutSettings
    source: str = "trainer"
    world: str = "simulator"


@dataclass(frozen=True)
class RewardSpec:
    settings: RewardSettings
    terms: tuple[RewardTerm, ...]
    transcripts: int = 0  # of each batch, to show
    pictures: bool = False  # the rows have `frames` and `fps`, and no completion


EngineSpec = RolloutSpec | FlowRolloutSpec | PolicyRolloutSpec
RoleSpec = TrainerSpec | EngineSpec | RewardSpec | SimulatorSpec


@dataclass(frozen=True)
class FlowOrder:
    sampling: FlowSampling
    group_size: int
    seed: int
    shown: int = 0  # how many samples come with a transcript
    decoded: bool = True
    cut_short: bool = False  # a distilled model ends each sample at a step drawn at random
    noise_level: float = 0.0  # above 0, the steps are those of a `NoisySchedule`
    retaken: int = 0  # how many of its last steps a trainer is to take again

    def showing(self, samples: Sequence[Row]) -> list[Row]:
        """Those samples, in their order. Each prompt has one before any has two."""
        chosen = {row.id for row in sorted(samples, key=lambda row: row.member)[: self.shown]}
        return [row for row in samples if row.id in chosen]


class Trainer(Protocol):
    def prepare(self, batch: Batch) -> Batch:
        """The batch with its pixels and sound turned into latents."""

    def infer(self, batch: Batch, probe: Probe, weights: str = LIVE) -> tuple[Batch, Metrics]:
        """The batch with the probe's fields added, and the probe's sums."""

    def evaluate(self, batch: Batch, objective: Objective, weights: str = LIVE) -> Metrics:
        """What `backward` returns, without gradients."""

    def backward(self, batch: Batch, objective: Objective) -> Metrics:
        """Accumulate gradients. Returns `loss`, and the objective's sums over all ranks."""

    def step(self, step: int) -> Metrics:
        """Clip, update at the learning rate of `step`, and clear the gradients."""

    def blend(self, into: str, decay: float) -> None:
        """Set that copy to `decay` times itself, and the rest from the live weights."""


class Rollout(Protocol):
    def generate(self, prompts: Batch, sampling: Sampling, group_size: int, seed: int) -> Batch:
        """A group of completions for each prompt.

        Their fields are the prompt's, and `token_ids`, `sampler_logprobs` and `text`.
        """


class FlowRollout(Protocol):
    def sample(self, prompts: Batch, order: FlowOrder, weights: str) -> Batch:
        """A group of samples for each prompt, in order.

        Their fields are the prompt's, with their own `recordings`. If decoded they have `frames`
        and `fps`. For each step to be retaken, `states` and `levels` say where it began.
        """


class PolicyRollout(Protocol):
    def play(
        self, orders: Sequence[Order], noise_level: float, activity: str
    ) -> tuple[list[Episode], Batch]:
        """The episodes in order, without any that the simulator lost for good.

        With noise, also a row for each of their decisions: its `group` is its episode's id, and
        its fields are what a `Retake` needs, with the engine's `logprob` and `value`.
        """


class Reward(Protocol):
    def score(self, batch: Batch, step: int) -> tuple[Batch, Metrics]:
        """The batch with rewards and some transcripts, and statistics of the rewards."""

    def map_groups(self, batch: Batch, function: GroupFunction) -> Batch:
        """Revise the index by a pure function that needs each whole group's fields."""


class Roles(Protocol):
    def trainer(self, name: str = "trainer") -> Trainer: ...

    def rollout(self, name: str = "rollout") -> Rollout: ...

    def flow_rollout(self, name: str = "rollout") -> FlowRollout: ...

    def policy_rollout(self, name: str = "rollout") -> PolicyRollout: ...

    def reward(self, name: str = "reward") -> Reward: ...

    def spare_rows(self, count: int, seed: int) -> Batch:
        """Training rows drawn at random, which leave the run's order of rows as it is."""
