"""Flow-DPO: denoise the winner better than the starting model does, and the loser worse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from cosmos_ray.algorithms.dpo import pairs_in, ranking
from cosmos_ray.algorithms.flow import FlowAlgorithm, RowMean
from cosmos_ray.algorithms.noising import Noised, Noising
from cosmos_ray.config.base import Fraction
from cosmos_ray.config.clips import ClipPairData
from cosmos_ray.config.generator import FlowSettings, OfflineFlowRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, Row, means, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums
from cosmos_ray.protocols.roles import START, Roles
from cosmos_ray.protocols.seeds import seed_for

TIE = 1e-6  # a smaller margin of errors is rounding


class FlowDPOSettings(FlowSettings):
    beta: PositiveFloat = 500.0
    caption_dropout: Fraction = 0.0
    sft_coef: NonNegativeFloat = 0.0


class FlowDPORecipe(OfflineFlowRecipe):
    needs_many_steps: ClassVar[bool] = True

    data: ClipPairData
    rl: FlowDPOSettings = FlowDPOSettings()


@dataclass(frozen=True)
class FlowPreference(RowMean):
    """A pair shares its noise. As a probe, this notes the `reference_error` that the loss reads."""

    inputs: Noising
    settings: FlowDPOSettings
    whole_groups: ClassVar[bool] = True

    def count(self, rows: Sequence[Row]) -> float:
        return len(rows) / 2

    def fields(
        self, outputs: tuple[Tensor, Noised], micro: MicroBatch
    ) -> tuple[dict[str, Sequence[Tensor]], Sums]:
        return {"reference_error": _errors(*outputs).split(1)}, {}

    def loss(self, outputs: tuple[Tensor, Noised], micro: MicroBatch) -> tuple[Tensor, Sums]:
        rl, errors, (winner, loser) = self.settings, _errors(*outputs), pairs_in(micro)
        rewards = -rl.beta / 2 * (errors - micro.tokens("reference_error"))
        losses = -F.logsigmoid(rewards[winner] - rewards[loser]) + rl.sft_coef * errors[winner]
        return losses.sum(), ranking(rewards[winner], rewards[loser], TIE * rl.beta)


def _errors(velocity: Tensor, noised: Noised) -> Tensor:
    return noised.row_means((velocity - noised.target).square())


class FlowDPO(FlowAlgorithm):
    recipe_type: ClassVar[type[Recipe]] = FlowDPORecipe

    def __init__(self, recipe: FlowDPORecipe) -> None:
        super().__init__(recipe, copies=(START,))
        rl = recipe.rl
        noising = Noising(rl.noise, seed_for(rl.seed, "noise"), rl.caption_dropout)
        held_out = Noising(rl.noise, seed_for(rl.validation.seed, "validation"))
        self.objective, self._held_out = FlowPreference(noising, rl), FlowPreference(held_out, rl)
        scale = (rl.noise, rl.beta, rl.sft_coef)
        self.goal = Goal("val/loss_avg", higher_is_better=False, scale=scale)

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        tokens = {"train/valid_token_count": float(sum(row.cost for row in rows.rows))}
        return _with_reference(roles, rows, self.objective), tokens

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        sums = roles.trainer().backward(batch, self.objective)
        return prefixed("train", means(sums, len(batch.groups()))) | self.step(roles, step)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch = _with_reference(roles, rows, self._held_out)
        sums = roles.trainer().evaluate(batch, self._held_out, self.exported)
        return self.showing(roles, batch), prefixed("val", means(sums, len(batch.groups())))


def _with_reference(roles: Roles, rows: Batch, probe: FlowPreference) -> Batch:
    return roles.trainer().infer(roles.trainer().prepare(rows), probe, START)[0]
