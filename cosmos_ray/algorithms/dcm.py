"""Discrete consistency: guess the same clean sample before and after one step of the teacher."""

import random
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat
from torch import Tensor

from cosmos_ray.algorithms.distilling import (
    Distilling,
    FewStepRecipe,
    FewStepSettings,
    GuessProbe,
    ask_teacher,
    guess_of,
    teachers_guess,
)
from cosmos_ray.algorithms.flow import RowMean
from cosmos_ray.algorithms.noising import Noised, Noising, shifted, sums_of
from cosmos_ray.config.generator import UniformNoise
from cosmos_ray.config.regime import Regime
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.batch import Batch, Fields, Metrics, means, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums
from cosmos_ray.protocols.roles import LIVE, START, Roles
from cosmos_ray.protocols.seeds import seed_for


class GridNoise(UniformNoise):
    law: ClassVar[Literal["uniform"]] = "uniform"  # type: ignore[misc]  # so it is no key


class DCMSettings(FewStepSettings):
    teacher_steps: Annotated[int, Field(ge=2)] = 48
    loss_scale: PositiveFloat = 100.0
    noise: GridNoise = GridNoise()


class DCMRecipe(FewStepRecipe):
    needs_many_steps: ClassVar[bool] = True  # of its teacher

    rl: DCMSettings = DCMSettings()


@dataclass(frozen=True)
class OnGrid(Noising):
    """At a level that leaves room for one of the teacher's steps, or `down` by that step."""

    steps: int = 48
    down: bool = False

    def _level(self, fields: Fields, rng: random.Random) -> float:
        even = (1 - rng.random()) * (1 - 1 / self.steps) + (not self.down) / self.steps
        return shifted(even, self.settings.shift or fields["shift"])


@dataclass(frozen=True)
class AfterTeacher:
    """The rows after one Euler step, which goes straight towards the teacher's guess."""

    noising: OnGrid
    guidance: float

    def __call__(self, micro: MicroBatch) -> Noised:
        before, after = self.noising(micro), replace(self.noising, down=True)(micro)
        guess = teachers_guess(micro, self.guidance)
        return replace(after, x=guess.lerp(before.x, after.level / before.level))


@dataclass(frozen=True)
class Consistency(RowMean):
    """Reads `next_guess`. A row's loss is a mean within each frame, and a sum over its frames."""

    inputs: Noising
    scale: float

    def loss(self, outputs: tuple[Tensor, Noised], micro: MicroBatch) -> tuple[Tensor, Sums]:
        noised, gap = outputs[1], guess_of(outputs) - micro.tokens("next_guess")
        areas = micro.tensor([row.tracks[0].clean[:, 0].numel() for row in noised.rows])
        return self.scale * (sums_of(gap.square(), noised.sizes) / areas).sum(), {}


class DCM(Distilling):
    """The teacher is the model as it started."""

    recipe_type: ClassVar[type[Recipe]] = DCMRecipe

    def __init__(self, recipe: DCMRecipe) -> None:
        super().__init__(recipe, Regime(sigmas=recipe.rl.sigmas), copies=(START,))
        self.rl = recipe.rl

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        targets = self._with_targets(roles, batch, seed_for(self.rl.seed, "noise"), LIVE)
        sums = roles.trainer().backward(*targets)
        return prefixed("train", means(sums, len(batch.rows))) | self.step(roles, step)

    def held_out_loss(self, roles: Roles, batch: Batch) -> Metrics:
        seed = seed_for(self.rl.validation.seed, "validation")
        targets = self._with_targets(roles, batch, seed, self.exported)
        return means(roles.trainer().evaluate(*targets, self.exported), len(batch.rows))

    def _with_targets(
        self, roles: Roles, batch: Batch, seed: int, weights: str
    ) -> tuple[Batch, Consistency]:
        rl, trainer = self.rl, roles.trainer()
        noising = OnGrid(rl.noise, seed, steps=rl.teacher_steps)
        batch = ask_teacher(trainer, START, batch, noising, rl.teacher_guidance)
        probe = GuessProbe(AfterTeacher(noising, rl.teacher_guidance), "next_guess")
        return trainer.infer(batch, probe, weights)[0], Consistency(noising, rl.loss_scale)
