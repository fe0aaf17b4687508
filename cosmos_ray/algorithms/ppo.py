"""PPO: one completion for each prompt, with a critic that spreads its reward over its tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from cosmos_ray.algorithms.online import Online
from cosmos_ray.algorithms.policy_loss import LogprobProbe, PolicyLossSettings, PolicyObjective
from cosmos_ray.algorithms.sampler_gap import SamplerCheck
from cosmos_ray.algorithms.values import AdvantageProbe, ValueLoss, ValueSettings
from cosmos_ray.config.base import Section
from cosmos_ray.config.sampling import SomeRewardTerms
from cosmos_ray.config.sections import OnlineRecipe, OnlineSettings, Recipe
from cosmos_ray.config.training import OptimizerSettings
from cosmos_ray.protocols.batch import Batch, Metrics, Row, merge_metrics, of_critic, prefixed
from cosmos_ray.protocols.model import MicroBatch, Sums, TokenScores
from cosmos_ray.protocols.roles import Roles, RoleSpec, TrainerSpec
from cosmos_ray.protocols.seeds import seed_for


class PPOSettings(OnlineSettings, ValueSettings, SamplerCheck):
    reward: SomeRewardTerms
    prompts_per_iteration: PositiveInt = 8
    ppo_epochs: PositiveInt = 4
    num_minibatches: PositiveInt = 1
    critic_warmup_iterations: NonNegativeInt = 0
    policy_clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    entropy_coef: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _whole_minibatches(self) -> Self:
        if self.prompts_per_iteration % self.num_minibatches:
            raise ValueError("prompts_per_iteration must be a multiple of rl.num_minibatches")
        return self


class CriticOptimizer(OptimizerSettings):
    lr: NonNegativeFloat = 1e-5


class CriticSettings(Section):
    optimizer: CriticOptimizer = CriticOptimizer()


class PPORecipe(OnlineRecipe):
    rl: PPOSettings
    critic: CriticSettings = CriticSettings()


@dataclass(frozen=True)
class WhitenedPolicyLoss(PolicyObjective):
    """Reads each token's `advantages`, and whitens them by the whole step's statistics."""

    mean: float = 0.0
    std: float = 1.0

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        return rows

    def advantages(self, outputs: TokenScores, micro: MicroBatch) -> tuple[Tensor, Sums]:
        return (micro.tokens("advantages") - self.mean) / (self.std + 1e-6), {}


class PPO(Online):
    recipe_type: ClassVar[type[Recipe]] = PPORecipe

    def __init__(self, recipe: PPORecipe) -> None:
        rl = recipe.rl
        super().__init__(recipe, rl.reward, rl.prompts_per_iteration, group_size=1)
        self.recipe, self.rl = recipe, rl
        loss = PolicyLossSettings(
            epsilon_low=rl.policy_clip,
            epsilon_high=rl.policy_clip,
            lower_bound_ratio=0,
            entropy_coef=rl.entropy_coef,
            max_logprob_gap=rl.max_logprob_gap,
        )
        self.objective = WhitenedPolicyLoss(loss, recipe.rollout)

    def roles(self) -> dict[str, RoleSpec]:
        recipe, roles = self.recipe, super().roles()
        policy = TrainerSpec.policy(recipe)
        roles["critic"] = replace(
            policy, optimizer=recipe.critic.optimizer, value_head=True, section="critic"
        )
        if self.rl.reference_kl_coef:
            roles["reference"] = TrainerSpec.reference(recipe)
        return roles

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        batch, metrics = self.draw(roles, rows, step)
        batch = batch.with_rows(row for row in batch.rows if math.isfinite(row.reward))
        metrics["valid_token_count"] = sum(row.cost for row in batch.rows)
        return batch, prefixed("train", metrics)

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        if not batch.rows:
            return {}
        rl, actor, critic = self.rl, roles.trainer(), roles.trainer("critic")
        batch, objective, metrics = self._estimate(roles, batch)
        size = rl.prompts_per_iteration // rl.num_minibatches
        seeds = [seed_for(rl.seed, "minibatch", step, epoch) for epoch in range(rl.ppo_epochs)]
        minibatches = [each for seed in seeds for each in batch.minibatches(size, seed)]
        updates = []
        for minibatch in minibatches:
            loss = critic.backward(minibatch, ValueLoss(rl))["loss"]
            updates.append({"train/value_loss": loss} | of_critic(critic.step(step)))
        if step > rl.critic_warmup_iterations:
            if len(minibatches) > 1:  # the weights will move, so note where they stood
                batch, _ = actor.infer(batch, LogprobProbe("old_logprobs", objective.sampling))
            for minibatch in minibatches:
                sums = actor.backward(batch.with_rows(minibatch.rows), objective)
                updates.append(objective.summarize(sums) | actor.step(step))
        metrics |= merge_metrics(updates)
        metrics["train/policy_loss"] = metrics.get("train/loss_avg", 0.0)
        metrics["train/loss_avg"] = metrics["train/policy_loss"] + metrics["train/value_loss"]
        return {"train/grad_norm": 0.0} | metrics

    def _estimate(self, roles: Roles, batch: Batch) -> tuple[Batch, PolicyObjective, Metrics]:
        if self.rl.reference_kl_coef:
            probe = LogprobProbe("reference_logprobs", self.recipe.rollout)
            batch, _ = roles.trainer("reference").infer(batch, probe)
        batch, sums = roles.trainer("critic").infer(batch, AdvantageProbe(self.rl))
        means = {name: total / sum(row.cost for row in batch.rows) for name, total in sums.items()}
        std = math.sqrt(max(means["square"] - means["advantage"] ** 2, 0))
        metrics = {"train/value_mean": means["value"], "train/advantage_std": std}
        if self.rl.reference_kl_coef:
            metrics["train/reference_kl_mean"] = means["kl"]
        return batch, replace(self.objective, mean=means["advantage"], std=std), metrics
