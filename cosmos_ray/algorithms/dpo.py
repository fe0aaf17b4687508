"""DPO: raise the chosen reply over the rejected one, each measured against a frozen reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from cosmos_ray.algorithms.policy_loss import LogprobProbe
from cosmos_ray.config.data import PairData
from cosmos_ray.config.sections import LoopSettings, Recipe
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, Row, means, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums, TokenQuery, TokenScores, summed
from cosmos_ray.protocols.roles import Roles, RoleSpec, TrainerSpec

TIE = 1e-4  # a smaller margin of log-probs is rounding


class DPOSettings(LoopSettings):
    batch_per_replica: PositiveInt = 32
    beta: PositiveFloat = 0.1
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    sft_coef: NonNegativeFloat = 0.0


class DPORecipe(Recipe):
    data: PairData
    rl: DPOSettings = DPOSettings()


@dataclass(frozen=True)
class PreferenceLoss:
    """A group is a pair, whose first member is the chosen one. Reads `reference_logprobs`."""

    settings: DPOSettings
    whole_groups: ClassVar[bool] = True

    def count(self, rows: Sequence[Row]) -> float:
        return len(rows) / 2

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        return rows

    def inputs(self, micro: MicroBatch) -> TokenQuery:
        return TokenQuery()

    def loss(self, outputs: TokenScores, micro: MicroBatch) -> tuple[Tensor, Sums]:
        rl, rows = self.settings, micro.rows
        chosen, rejected = pairs_in(micro)
        rewards = rl.beta * micro.row_sums(outputs.logprobs - micro.tokens("reference_logprobs"))
        margins = rewards[chosen] - rewards[rejected]
        losses = -torch.lerp(F.logsigmoid(margins), F.logsigmoid(-margins), rl.label_smoothing)
        if rl.sft_coef:
            per_token = micro.row_sums(outputs.logprobs) / micro.tensor([row.cost for row in rows])
            losses = losses - rl.sft_coef * per_token[chosen]
        return losses.sum(), ranking(rewards[chosen], rewards[rejected], TIE * rl.beta)


def pairs_in(micro: MicroBatch) -> tuple[Tensor, ...]:
    """The places of the winners, and of their losers."""
    rows = micro.rows
    by_pair = sorted(range(len(rows)), key=lambda at: (rows[at].group, rows[at].member))
    return micro.tensor(by_pair, torch.int64).view(-1, 2).unbind(1)


def ranking(winners: Tensor, losers: Tensor, tie: float) -> Sums:
    margins = winners - losers
    return summed(
        {
            "dpo_accuracy": (margins.sign() * (margins.abs() > tie) + 1) / 2,
            "dpo_reward_margin": margins,
            "dpo_reward_winner": winners,
            "dpo_reward_loser": losers,
        }
    )


class DPO:
    recipe_type: ClassVar[type[Recipe]] = DPORecipe

    def __init__(self, recipe: DPORecipe) -> None:
        rl = recipe.rl
        self.recipe, self.rows_per_step = recipe, rl.batch_per_replica
        self.objective = PreferenceLoss(rl)
        scale = (rl.beta, rl.label_smoothing, rl.sft_coef)
        self.goal = Goal("val/loss_avg", higher_is_better=False, scale=scale)

    def roles(self) -> dict[str, RoleSpec]:
        recipe = self.recipe
        return {"trainer": TrainerSpec.policy(recipe), "reference": TrainerSpec.reference(recipe)}

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch, _ = roles.trainer("reference").infer(rows, LogprobProbe("reference_logprobs"))
        return batch, {"train/valid_token_count": sum(row.cost for row in rows.rows)}

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        sums = roles.trainer().backward(batch, self.objective)
        return prefixed("train", means(sums, len(batch.groups()))) | roles.trainer().step(step)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch, _ = self.collect(roles, rows, step)
        sums = roles.trainer().evaluate(batch, self.objective)
        return batch, prefixed("val", means(sums, len(batch.groups())))
