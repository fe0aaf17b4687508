"""GRPO: sample a group for each prompt, and move towards its better-rewarded members."""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from cosmos_ray.algorithms.advantages import ignore_shared_openings, is_informative, with_advantages
from cosmos_ray.algorithms.online import Online
from cosmos_ray.algorithms.policy_loss import LogprobProbe, PolicyLossSettings, PolicyObjective
from cosmos_ray.config.base import Fraction
from cosmos_ray.config.sampling import SomeRewardTerms
from cosmos_ray.config.sections import OnlineRecipe, OnlineSettings, Recipe
from cosmos_ray.protocols.batch import Batch, Metrics, merge_metrics, prefixed
from cosmos_ray.protocols.roles import Roles, RoleSpec, TrainerSpec
from cosmos_ray.protocols.seeds import seed_for


class GRPOSettings(OnlineSettings, PolicyLossSettings):
    reward: SomeRewardTerms
    group_size: Annotated[int, Field(ge=2)] = 8
    batch_per_replica: PositiveInt = 32
    mini_batch_per_replica: NonNegativeInt = 0
    epochs: PositiveInt = 1
    unbiased_advantage: bool = False
    mask_truncated_completions: bool = False
    min_filter_prefix_tokens: NonNegativeInt = 0
    min_informative_groups_frac: Fraction = 0.0
    max_redraws: NonNegativeInt = 4

    @model_validator(mode="after")
    def _coherent_batches(self) -> Self:
        for key in ("group_size", "mini_batch_per_replica"):
            if (part := getattr(self, key)) and self.batch_per_replica % part:
                raise ValueError(
                    f"batch_per_replica ({self.batch_per_replica} completions) must be a multiple "
                    f"of rl.{key} ({part})"
                )
        if not self.min_informative_groups_frac and not self.is_default("max_redraws"):
            raise ValueError("max_redraws has no effect without rl.min_informative_groups_frac")
        if self.staleness and not self.sampler_ratio_cap:
            raise ValueError("staleness needs importance weights. Set rl.sampler_ratio_cap")
        return self


class GRPORecipe(OnlineRecipe):
    rl: GRPOSettings


class GRPO(Online):
    recipe_type: ClassVar[type[Recipe]] = GRPORecipe

    def __init__(self, recipe: GRPORecipe) -> None:
        self.recipe, self.rl = recipe, recipe.rl
        size = self.rl.group_size
        super().__init__(recipe, self.rl.reward, self.rl.batch_per_replica // size, size)
        self.objective = PolicyObjective(self.rl, recipe.rollout)

    def roles(self) -> dict[str, RoleSpec]:
        reference = {"reference": TrainerSpec.reference(self.recipe)} if self.rl.kl_beta else {}
        return super().roles() | reference

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        rl = self.rl
        batch, metrics = self.draw(roles, rows, step)
        batch = self._replace_tied_groups(roles, batch, step)
        groups = [with_advantages(group, not rl.unbiased_advantage) for group in batch.groups()]
        batch = batch.with_rows(
            replace(row, ignored=row.cost)
            if row.truncated and rl.mask_truncated_completions
            else row
            for group in groups
            for row in group
        )
        if rl.min_filter_prefix_tokens:
            ignore = partial(ignore_shared_openings, least=rl.min_filter_prefix_tokens)
            batch = roles.reward().map_groups(batch, ignore)
        metrics["grpo_informative_group_count"] = sum(map(is_informative, groups))
        metrics["valid_token_count"] = sum(row.trained for row in batch.rows)
        return batch, prefixed("train", metrics)

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        rl, objective, trainer = self.rl, self.objective, roles.trainer()
        size = rl.mini_batch_per_replica or len(batch.rows)
        seeds = [seed_for(rl.seed, "minibatch", step, epoch) for epoch in range(rl.epochs)]
        minibatches = [each for seed in seeds for each in batch.minibatches(size, seed)]
        needed = {row.id: row for rows in minibatches for row in objective.select(rows.rows)}
        batch = batch.with_rows(needed.values())
        if rl.kl_beta:
            probe = LogprobProbe("reference_logprobs", objective.sampling)
            batch, _ = roles.trainer("reference").infer(batch, probe)
        if len(minibatches) > 1:  # the weights will move, so note where they stood
            batch, _ = trainer.infer(batch, LogprobProbe("old_logprobs", objective.sampling))
        updates = []
        for minibatch in minibatches:
            sums = trainer.backward(batch.with_rows(minibatch.rows), objective)
            updates.append(objective.summarize(sums) | trainer.step(step))
        return merge_metrics(updates)

    def _replace_tied_groups(self, roles: Roles, batch: Batch, step: int) -> Batch:
        """DAPO's dynamic sampling. After the last round the step goes on with what it has."""
        for attempt in range(self.rl.max_redraws):
            kept = [group for group in batch.groups() if is_informative(group)]
            if len(kept) >= self.rl.min_informative_groups_frac * self.rows_per_step:
                break
            seed = seed_for(self.rl.seed, "redraw", step, attempt)
            fresh, _ = self.draw(
                roles, roles.spare_rows(self.rows_per_step - len(kept), seed), step
            )
            batch = batch.with_rows(row for group in kept for row in group) + fresh
        return batch
