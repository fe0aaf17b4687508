"""What the three stages of few-step distillation have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator
from torch import Tensor

from cosmos_ray.algorithms.flow import FlowAlgorithm
from cosmos_ray.algorithms.noising import Noised, Noising
from cosmos_ray.config.clips import ClipData
from cosmos_ray.config.conventions import Guidance
from cosmos_ray.config.generator import FlowRecipe, FlowSampling, FlowSettings, UniformNoise
from cosmos_ray.config.regime import FOUR_STEPS, Regime, Sigmas
from cosmos_ray.config.sampling import RewardSettings, RewardTerms
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums
from cosmos_ray.protocols.roles import FlowRolloutSpec, RewardSpec, Roles, RoleSpec, Trainer


class DistillSettings(FlowSettings):
    reward: RewardTerms = ()  # it only judges validation's samples


class DistillRecipe(FlowRecipe):
    trains_on_samples: ClassVar[bool] = False

    data: ClipData
    rl: DistillSettings = DistillSettings()
    reward: RewardSettings = RewardSettings()

    @model_validator(mode="after")
    def _vision_alone(self) -> Self:
        for key in ("sound", "robot"):
            if self.data.has(key):
                raise ValueError(f"data.{key}: {self.algorithm} trains on pictures and video alone")
        if self.rl.reward and not self.rl.validation.enabled:
            raise ValueError("rl.reward only judges held-out samples: set rl.validation.enabled")
        return self

    @model_validator(mode="after")
    def _no_idle_role(self) -> Self:
        samples = self.trains_on_samples or self.rl.reward or self.rl.validation.shown
        for name, used in (("rollout", samples), ("reward", self.rl.reward)):
            section = getattr(self, name)
            if not used and not all(map(section.is_default, section.model_fields_set)):
                other = " or rl.validation.shown" * (name == "rollout")
                raise ValueError(f"{name} has no effect without rl.reward{other}")
        return self


class FewStepSettings(DistillSettings):
    sigmas: Annotated[Sigmas, Field(min_length=1)] = FOUR_STEPS
    teacher_guidance: Guidance = 1.5
    noise: UniformNoise = UniformNoise()


class FewStepRecipe(DistillRecipe):
    distils: ClassVar[bool] = True

    @model_validator(mode="after")
    def _own_steps(self) -> Self:
        sections = {"rollout": self.rollout, "rl.validation.sampling": self.rl.validation.sampling}
        for name, section in sections.items():
            for key in section.model_fields_set & FlowSampling.model_fields.keys():
                if not section.is_default(key):
                    raise ValueError(
                        f"{name}.{key} has no effect: it samples at rl.sigmas, unguided"
                    )
        return self


@dataclass(frozen=True)
class GuessProbe:
    """Notes the clean sample that the model's velocity points to."""

    inputs: Callable[[MicroBatch], Noised]
    name: str

    def fields(
        self, outputs: tuple[Tensor, Noised], micro: MicroBatch
    ) -> tuple[dict[str, Sequence[Tensor]], Sums]:
        return {self.name: guess_of(outputs).cpu().split(outputs[1].sizes)}, {}


def guess_of(outputs: tuple[Tensor, Noised]) -> Tensor:
    velocity, noised = outputs
    return noised.x - noised.level * velocity


def ask_teacher(
    teacher: Trainer, weights: str, batch: Batch, noising: Noising, guidance: float
) -> Batch:
    """Adds the fields that `teachers_guess` reads."""
    batch, _ = teacher.infer(batch, GuessProbe(noising, "teacher_guess"), weights)
    if guidance == 1:
        return batch
    unprompted = GuessProbe(replace(noising, caption_dropout=1.0), "unprompted_guess")
    return teacher.infer(batch, unprompted, weights)[0]


def teachers_guess(micro: MicroBatch, guidance: float) -> Tensor:
    guess = micro.tokens("teacher_guess")
    return guess if guidance == 1 else micro.tokens("unprompted_guess").lerp(guess, guidance)


class Distilling(FlowAlgorithm):
    def __init__(self, recipe: DistillRecipe, regime: Regime, copies: tuple[str, ...] = ()) -> None:
        super().__init__(recipe, copies, regime)
        self._judge = RewardSpec(recipe.reward, recipe.rl.reward, pictures=True)
        self.goal = Goal("val/loss_avg", False, scale=(recipe.rl.noise, regime))
        if self._judge.terms:
            self.goal = Goal("val/reward_mean", True, scale=(recipe.validation_sampling(), regime))

    def roles(self) -> dict[str, RoleSpec]:
        if not self._judge.terms:
            return super().roles()
        rollout = FlowRolloutSpec(self._recipe.rollout)
        return super().roles() | {"rollout": rollout, "reward": self._judge}

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        return roles.trainer().prepare(rows), {}

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch = roles.trainer().prepare(rows)
        losses = prefixed("val", self.held_out_loss(roles, batch))
        if not self._judge.terms:
            return self.showing(roles, batch), losses
        samples, scores = self.judged(roles, batch, step)
        return samples, losses | scores

    def held_out_loss(self, roles: Roles, batch: Batch) -> Metrics:
        raise NotImplementedError
