"""DiffusionNFT: a lagged policy samples a group for each prompt, and the rewards steer the flow."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from cosmos_ray.algorithms.flow import FlowAlgorithm, scored_samples
from cosmos_ray.algorithms.nft_loss import NFTLoss, NFTLossSettings, VelocityProbe, standardized
from cosmos_ray.algorithms.noising import Noising
from cosmos_ray.config.base import Section
from cosmos_ray.config.generator import FlowRecipe, FlowSettings, FlowValidation, UniformNoise
from cosmos_ray.config.sampling import RewardSettings, SomeRewardTerms
from cosmos_ray.config.sections import Overlap, Recipe
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, means, merge_metrics, prefixed
from cosmos_ray.protocols.roles import (
    START,
    FlowOrder,
    FlowRolloutSpec,
    RewardSpec,
    Roles,
    RoleSpec,
)
from cosmos_ray.protocols.seeds import seed_for

OLD = "old"
SHOWN_IN_TRAINING = 16


class LagSettings(Section):
    update_every: PositiveInt = 10
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.0


class ShownValidation(FlowValidation):
    shown: Annotated[int, Field(ge=0, le=256)] = 16


class NFTSettings(FlowSettings, NFTLossSettings, Overlap):
    reward: SomeRewardTerms
    group_size: Annotated[int, Field(ge=2)] = 8
    epochs: PositiveInt = 1
    show_every: NonNegativeInt = 25
    old: LagSettings = LagSettings()
    noise: UniformNoise = UniformNoise()
    validation: ShownValidation = ShownValidation()

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.batch_per_replica % self.group_size:
            raise ValueError(
                f"batch_per_replica ({self.batch_per_replica} samples) must be a multiple of "
                f"rl.group_size ({self.group_size})"
            )
        if self.r_map == "linear" and not self.is_default("r_tau"):
            raise ValueError("r_tau has no effect unless rl.r_map=sigmoid")
        return self


class NFTRecipe(FlowRecipe):
    rl: NFTSettings
    reward: RewardSettings = RewardSettings()


class NFT(FlowAlgorithm):
    recipe_type: ClassVar[type[Recipe]] = NFTRecipe

    def __init__(self, recipe: NFTRecipe) -> None:
        self.recipe, self.rl = recipe, recipe.rl
        super().__init__(recipe, copies=(OLD, START) if self.rl.kl_beta else (OLD,))
        self.rows_per_step = self.rl.batch_per_replica // self.rl.group_size
        self.goal = Goal("val/reward_mean", True, scale=(recipe.validation_sampling(),))

    def roles(self) -> dict[str, RoleSpec]:
        return super().roles() | {
            "rollout": FlowRolloutSpec(self.recipe.rollout),
            "reward": RewardSpec(self.recipe.reward, self.rl.reward, pictures=True),
        }

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        seed, every = seed_for(self.rl.seed, "rollout", step), self.rl.show_every
        shown = SHOWN_IN_TRAINING if every and (step == 1 or step % every == 0) else 0
        order = FlowOrder(self.recipe.rollout, self.rl.group_size, seed, shown)
        batch, metrics = scored_samples(roles, rows, order, OLD, step)
        scored = [row for group in batch.groups() for row in standardized(group)]
        return batch.with_rows(scored), prefixed("train", metrics)

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        rl, trainer, updates = self.rl, roles.trainer(), []
        for epoch in range(rl.epochs if batch.rows else 0):
            noising = Noising(rl.noise, seed_for(rl.seed, "noise", epoch), by_group=False)
            probed, _ = trainer.infer(batch, VelocityProbe(noising, "old_velocity"), OLD)
            if rl.kl_beta:
                probe = VelocityProbe(noising, "reference_velocity")
                probed, _ = trainer.infer(probed, probe, START)
            sums = trainer.backward(probed, NFTLoss(noising, rl))
            updates.append(prefixed("train", means(sums, len(batch.rows))) | trainer.step(step))
        if step % rl.old.update_every == 0:
            trainer.blend(OLD, rl.old.decay)
        return merge_metrics(updates) | self.average(roles, step)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        return self.judged(roles, rows, step)
