"""Cloning: a policy's flow learns the chunk of actions that followed each view."""

import random
from dataclasses import dataclass, replace
from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor

from cosmos_ray.algorithms.flow import RowMean
from cosmos_ray.config.policy import Demonstrations, PolicyLoop, PolicyRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, means, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums
from cosmos_ray.protocols.policy import Cloning
from cosmos_ray.protocols.roles import Roles, RoleSpec, TrainerSpec
from cosmos_ray.protocols.seeds import seed_for


class PolicySFTSettings(PolicyLoop):
    batch_per_replica: PositiveInt = 64


class PolicySFTRecipe(PolicyRecipe):
    data: Demonstrations
    rl: PolicySFTSettings = PolicySFTSettings()


@dataclass(frozen=True)
class ChunkMatching(RowMean):
    seed: int

    def inputs(self, micro: MicroBatch) -> Cloning:
        """Levels follow Beta(1.5, 1), as pi0.5's and GR00T's did."""
        seeds = [seed_for(self.seed, row.id) for row in micro.rows]
        return Cloning(seeds, [0.001 + 0.999 * random.Random(s).random() ** (2 / 3) for s in seeds])

    def loss(self, errors: Tensor, micro: MicroBatch) -> tuple[Tensor, Sums]:
        return errors.square().mean(1).sum(), {}


class PolicySFT:
    recipe_type: ClassVar[type[Recipe]] = PolicySFTRecipe
    goal = Goal("val/loss_avg", higher_is_better=False)

    def __init__(self, recipe: PolicySFTRecipe) -> None:
        self.recipe, self.rows_per_step = recipe, recipe.rl.batch_per_replica

    def roles(self) -> dict[str, RoleSpec]:
        return {"trainer": replace(TrainerSpec.policy(self.recipe), robot=self.recipe.data.robot)}

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        return rows, {}

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        sums = roles.trainer().backward(
            batch, ChunkMatching(seed_for(self.recipe.rl.seed, "noise"))
        )
        return prefixed("train", means(sums, len(batch.rows))) | roles.trainer().step(step)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        sums = roles.trainer().evaluate(rows, ChunkMatching(seed_for("validation")))
        return rows, prefixed("val", means(sums, len(rows.rows)))
