"""What the algorithms that train a flow model have in common: the EMA, and samples to look at."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from cosmos_ray.config.generator import EmaSettings, FlowRecipe
from cosmos_ray.config.regime import Regime
from cosmos_ray.protocols.batch import Batch, Metrics, Row, prefixed
from cosmos_ray.protocols.roles import (
    EMA,
    LIVE,
    FlowOrder,
    FlowRolloutSpec,
    Roles,
    RoleSpec,
    TrainerSpec,
)
from cosmos_ray.protocols.seeds import seed_for


def ema_decay(settings: EmaSettings, step: int) -> float:
    """Karras et al.'s power function, whose width is `rate` times the run's length so far."""
    precision = settings.rate**-2
    exponent = np.roots([1, 7, 16 - precision, 12 - precision]).real.max()
    return float((1 - 1 / (step + settings.iteration_shift)) ** (exponent + 1))


def scored_samples(
    roles: Roles, rows: Batch, order: FlowOrder, weights: str, step: int
) -> tuple[Batch, Metrics]:
    batch, metrics = roles.reward().score(roles.flow_rollout().sample(rows, order, weights), step)
    pairs = zip(batch.transcripts, order.showing(batch.rows), strict=True)
    shown = tuple(replace(each, reward=row.reward) for each, row in pairs)
    return replace(batch, transcripts=shown), metrics


class RowMean:
    """The base of an objective that weighs all rows alike, whatever their size."""

    whole_groups: ClassVar[bool] = False

    def count(self, rows: Sequence[Row]) -> float:
        return len(rows)

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        return rows


class FlowAlgorithm:
    def __init__(
        self, recipe: FlowRecipe, copies: tuple[str, ...] = (), regime: Regime | None = None
    ) -> None:
        self._recipe, self._rl, self._regime = recipe, recipe.rl, regime
        self._copies = copies + (EMA,) * recipe.rl.ema.enabled
        self.rows_per_step = recipe.rl.batch_per_replica
        self.exported = EMA if recipe.rl.ema.enabled else LIVE  # the weights that are validated

    def roles(self) -> dict[str, RoleSpec]:
        recipe, validation = self._recipe, self._rl.validation
        trainer = replace(
            TrainerSpec.policy(recipe),
            copies=self._copies,
            reinit=recipe.model.reinit,
            regime=self._regime,
        )
        rollout = {"rollout": FlowRolloutSpec(recipe.rollout)}
        return {"trainer": trainer, **(rollout if validation.enabled and validation.shown else {})}

    def step(self, roles: Roles, step: int) -> Metrics:
        metrics = roles.trainer().step(step)
        return metrics | self.average(roles, step)

    def average(self, roles: Roles, step: int) -> Metrics:
        if not self._rl.ema.enabled:
            return {}
        roles.trainer().blend(EMA, decay := ema_decay(self._rl.ema, step))
        return {"train/ema_decay": decay}

    def validation_order(self) -> FlowOrder:
        settings, sampling = self._rl.validation, self._recipe.validation_sampling()
        seed = seed_for(settings.seed, "validation")
        return FlowOrder(sampling, settings.sampling.n_generation, seed, settings.shown)

    def judged(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch, metrics = scored_samples(roles, rows, self.validation_order(), self.exported, step)
        kept = {k: v for k, v in metrics.items() if k.endswith(("_mean", "_std", "_count"))}
        return batch, prefixed("val", kept)

    def showing(self, roles: Roles, rows: Batch) -> Batch:
        """With samples for the first held-out captions, at the sizes of their clips."""
        order = self.validation_order()
        first = [r for r in rows.rows if r.group * order.group_size < order.shown and not r.member]
        if not first:
            return rows
        made = roles.flow_rollout().sample(rows.with_rows(first), order, self.exported)
        return replace(rows, transcripts=made.transcripts)
