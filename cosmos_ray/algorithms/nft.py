"""DiffusionNFT: a lagged policy samples a group for each prompt, and the rewards steer the flow."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from cosmos_ray.algorithms.flow_online import (
    OnlineFlow,
    OnlineFlowRecipe,
    OnlineFlowSettings,
    VelocityProbe,
)
from cosmos_ray.algorithms.nft_loss import NFTLoss, NFTLossSettings
from cosmos_ray.algorithms.noising import Noising
from cosmos_ray.config.base import Section
from cosmos_ray.config.generator import UniformNoise
from cosmos_ray.config.sections import Overlap, Recipe
from cosmos_ray.protocols.batch import Batch, Metrics, means, merge_metrics, prefixed
from cosmos_ray.protocols.roles import (
    START,
    Roles,
)
from cosmos_ray.protocols.seeds import seed_for

OLD = "old"


class LagSettings(Section):
    update_every: PositiveInt = 10
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.0


class NFTSettings(OnlineFlowSettings, NFTLossSettings, Overlap):
    old: LagSettings = LagSettings()
    noise: UniformNoise = UniformNoise()

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.r_map == "linear" and not self.is_default("r_tau"):
            raise ValueError("r_tau has no effect unless rl.r_map=sigmoid")
        return self


class NFTRecipe(OnlineFlowRecipe):
    rl: NFTSettings


class NFT(OnlineFlow):
    recipe_type: ClassVar[type[Recipe]] = NFTRecipe

    def __init__(self, recipe: NFTRecipe) -> None:
        super().__init__(recipe, copies=(OLD, START) if recipe.rl.kl_beta else (OLD,))
        self.rl = recipe.rl

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        return self.credited(roles, rows, self.order(step), OLD, step)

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
