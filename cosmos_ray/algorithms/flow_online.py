"""What the algorithms that train a generator on its own rewarded samples have in common."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from cosmos_ray.algorithms.flow import FlowAlgorithm, scored_samples
from cosmos_ray.algorithms.noising import Noised, Noising
from cosmos_ray.config.generator import FlowRecipe, FlowSettings, FlowValidation
from cosmos_ray.config.sampling import RewardSettings, SomeRewardTerms
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, Row, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums
from cosmos_ray.protocols.roles import FlowOrder, FlowRolloutSpec, RewardSpec, Roles, RoleSpec
from cosmos_ray.protocols.seeds import seed_for

SHOWN_IN_TRAINING, STD_EPSILON = 16, 1e-4


class ShownValidation(FlowValidation):
    shown: Annotated[int, Field(ge=0, le=256)] = 16


class OnlineFlowSettings(FlowSettings):
    reward: SomeRewardTerms
    group_size: Annotated[int, Field(ge=2)] = 8
    epochs: PositiveInt = 1
    show_every: NonNegativeInt = 25
    validation: ShownValidation = ShownValidation()

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.batch_per_replica % self.group_size:
            raise ValueError(
                f"batch_per_replica ({self.batch_per_replica} samples) must be a multiple of "
                f"rl.group_size ({self.group_size})"
            )
        return self


class OnlineFlowRecipe(FlowRecipe):
    rl: OnlineFlowSettings
    reward: RewardSettings = RewardSettings()


def standardized(group: Sequence[Row]) -> list[Row]:
    """Without the rows that have no reward, which take no loss."""
    scored = [row for row in group if math.isfinite(row.reward)]
    if len(rewards := [row.reward for row in scored]) < 2:
        return scored
    mean, scale = statistics.fmean(rewards), statistics.stdev(rewards) + STD_EPSILON
    return [replace(row, advantage=(row.reward - mean) / scale) for row in scored]


@dataclass(frozen=True)
class VelocityProbe:
    inputs: Noising
    name: str

    def fields(
        self, outputs: tuple[Tensor, Noised], micro: MicroBatch
    ) -> tuple[dict[str, Sequence[Tensor]], Sums]:
        velocity, noised = outputs
        return {self.name: velocity.cpu().split(noised.sizes)}, {}


class OnlineFlow(FlowAlgorithm):
    _recipe: OnlineFlowRecipe

    def __init__(self, recipe: OnlineFlowRecipe, copies: tuple[str, ...]) -> None:
        super().__init__(recipe, copies)
        self.rows_per_step = recipe.rl.batch_per_replica // recipe.rl.group_size
        self.goal = Goal("val/reward_mean", True, scale=(recipe.validation_sampling(),))

    def roles(self) -> dict[str, RoleSpec]:
        recipe = self._recipe
        return super().roles() | {
            "rollout": FlowRolloutSpec(recipe.rollout),
            "reward": RewardSpec(recipe.reward, recipe.rl.reward, pictures=True),
        }

    def order(self, step: int) -> FlowOrder:
        """A group of samples for each of that step's prompts."""
        rl = self._recipe.rl
        shows = rl.show_every and (step == 1 or step % rl.show_every == 0)
        seed, shown = seed_for(rl.seed, "rollout", step), SHOWN_IN_TRAINING if shows else 0
        return FlowOrder(self._recipe.rollout, rl.group_size, seed, shown)

    def credited(
        self, roles: Roles, rows: Batch, order: FlowOrder, weights: str, step: int
    ) -> tuple[Batch, Metrics]:
        """The samples that earned a reward, each with its advantage in its group."""
        batch, metrics = scored_samples(roles, rows, order, weights, step)
        scored = [row for group in batch.groups() for row in standardized(group)]
        return batch.with_rows(scored), prefixed("train", metrics)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        return self.judged(roles, rows, step)
