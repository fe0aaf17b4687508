"""Teacher forcing: flow matching in which each chunk sees only the clean chunks before it."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from cosmos_ray.algorithms.distilling import Distilling, DistillRecipe, DistillSettings
from cosmos_ray.algorithms.flow_sft import FlowMatching, LossWeights
from cosmos_ray.algorithms.noising import Noising
from cosmos_ray.config.base import Fraction
from cosmos_ray.config.regime import Chunking, Regime
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.batch import Batch, Metrics, prefixed
from cosmos_ray.protocols.roles import Roles
from cosmos_ray.protocols.seeds import seed_for


class TeacherForcingSettings(DistillSettings):
    chunk_size: PositiveInt = 3  # latent frames
    history_chunks: PositiveInt | None = None
    caption_dropout: Fraction = 0.1
    control_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0


class TeacherForcingRecipe(DistillRecipe):
    needs_many_steps: ClassVar[bool] = True

    rl: TeacherForcingSettings = TeacherForcingSettings()

    def chunking(self) -> Chunking:
        """The last whole chunk of a clip must see what every later chunk of a long video will."""
        size, frames = self.rl.chunk_size, self.data.num_frames or 0
        most = (frames - 1) // (4 * size) - 1
        history = self.rl.history_chunks or max(most, 1)
        return Chunking(size=size, history=history, clip_frames=max(frames, 1))

    def least_frames(self) -> int:
        return self.chunking().least_frames

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.rl.control_dropout and not self.data.controls:
            raise ValueError("rl.control_dropout has no effect without data.controls")
        if (chunks := self.chunking()).clip_frames < chunks.least_frames:
            raise ValueError(
                f"chunks of {chunks.size} latent frames with a history of {chunks.history} need "
                f"data.num_frames={chunks.least_frames} or more. Raise it, or lower "
                "rl.chunk_size or rl.history_chunks"
            )
        return self


class TeacherForcing(Distilling):
    recipe_type: ClassVar[type[Recipe]] = TeacherForcingRecipe

    def __init__(self, recipe: TeacherForcingRecipe) -> None:
        super().__init__(recipe, Regime(chunking=recipe.chunking()))
        self.rl = recipe.rl

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        rl, seed = self.rl, seed_for(self.rl.seed, "noise")
        noising = Noising(rl.noise, seed, rl.caption_dropout, control_dropout=rl.control_dropout)
        sums = roles.trainer().backward(batch, FlowMatching(noising, LossWeights()))
        return prefixed("train", {"loss_avg": sums["loss"]}) | self.step(roles, step)

    def held_out_loss(self, roles: Roles, batch: Batch) -> Metrics:
        noising = Noising(self.rl.noise, seed_for(self.rl.validation.seed, "validation"))
        sums = roles.trainer().evaluate(batch, FlowMatching(noising, LossWeights()), self.exported)
        return {"loss_avg": sums["loss"]}
