"""Flow matching: predict noise less data, for pictures, video, sound and actions."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor

from cosmos_ray.algorithms.flow import FlowAlgorithm, RowMean
from cosmos_ray.algorithms.noising import Noised, Noising, sums_of
from cosmos_ray.config.base import Fraction, Section
from cosmos_ray.config.clips import ClipData
from cosmos_ray.config.generator import FlowSettings, OfflineFlowRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, means, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums
from cosmos_ray.protocols.roles import Roles
from cosmos_ray.protocols.seeds import seed_for


class LossWeights(Section):
    vision: NonNegativeFloat = 1.0
    action: NonNegativeFloat = 10.0
    sound: NonNegativeFloat = 2.0


class ActionModes(Section):
    wam: NonNegativeFloat = 1.0
    forward_dynamics: NonNegativeFloat = 0.0
    inverse_dynamics: NonNegativeFloat = 0.0


class FlowSFTSettings(FlowSettings):
    caption_dropout: Fraction = 0.1
    control_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    clean_frames: Annotated[tuple[NonNegativeFloat, ...], Field(max_length=64)] = (0.7, 0.2, 0.1)
    loss_weights: LossWeights = LossWeights()
    action_modes: ActionModes = ActionModes()


class FlowSFTRecipe(OfflineFlowRecipe):
    needs_many_steps: ClassVar[bool] = True

    data: ClipData
    rl: FlowSFTSettings = FlowSFTSettings()

    @model_validator(mode="after")
    def _chances(self) -> Self:
        rl = self.rl
        if not sum(rl.clean_frames) or not sum(rl.action_modes.model_dump().values()):
            raise ValueError("rl.clean_frames and rl.action_modes each need a chance above 0")
        idle, needs = ("clean_frames", "with") if self.data.robot else ("action_modes", "without")
        if not rl.is_default(idle):
            raise ValueError(f"rl.{idle} has no effect {needs} data.robot")
        if not self.data.controls and not rl.is_default("control_dropout"):
            raise ValueError("rl.control_dropout has no effect without data.controls")
        return self


@dataclass(frozen=True)
class FlowMatching(RowMean):
    """Each track's mean squared error, in which its clean frames count as zeros."""

    inputs: Noising
    weights: LossWeights

    def loss(self, outputs: tuple[Tensor, Noised], micro: MicroBatch) -> tuple[Tensor, Sums]:
        velocity, noised = outputs
        tracks = [track for row in noised.rows for track in row.tracks]
        errors = sums_of((velocity - noised.target).square(), [t.clean.numel() for t in tracks])
        errors = errors / micro.tensor([t.clean[: t.width].numel() for t in tracks])
        sums = {
            f"{kind}_loss": (errors.detach() * micro.tensor([t.kind == kind for t in tracks])).sum()
            for kind in dict.fromkeys(track.kind for track in tracks)
        }
        return errors @ micro.tensor([getattr(self.weights, t.kind) for t in tracks]), sums


class FlowSFT(FlowAlgorithm):
    recipe_type: ClassVar[type[Recipe]] = FlowSFTRecipe

    def __init__(self, recipe: FlowSFTRecipe) -> None:
        super().__init__(recipe)
        self.rl = rl = recipe.rl
        scale = (rl.noise, rl.clean_frames, rl.loss_weights, rl.action_modes)
        self.goal = Goal("val/loss_avg", higher_is_better=False, scale=scale)

    def objective(
        self, seed: int, caption_dropout: float, control_dropout: float = 0.0
    ) -> FlowMatching:
        rl = self.rl
        chances = caption_dropout, rl.clean_frames, rl.action_modes.model_dump()
        noising = Noising(rl.noise, seed, *chances, control_dropout=control_dropout)
        return FlowMatching(noising, rl.loss_weights)

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        return roles.trainer().prepare(rows), {
            "train/valid_token_count": sum(row.cost for row in rows.rows),
            "train/token_count": sum(row.shared + row.cost for row in rows.rows),
        }

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        rl = self.rl
        objective = self.objective(
            seed_for(rl.seed, "noise"), rl.caption_dropout, rl.control_dropout
        )
        sums = roles.trainer().backward(batch, objective)
        return prefixed("train", means(sums, len(batch.rows))) | self.step(roles, step)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch = roles.trainer().prepare(rows)
        objective = self.objective(seed_for(self.rl.validation.seed, "validation"), 0.0)
        sums = roles.trainer().evaluate(batch, objective, self.exported)
        return self.showing(roles, batch), prefixed("val", means(sums, len(batch.rows)))
