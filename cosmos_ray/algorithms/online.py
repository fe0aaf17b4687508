"""What the algorithms that sample from the policy have in common."""

import statistics

from cosmos_ray.algorithms.sampler_gap import DOUBTED, check_engines
from cosmos_ray.config.sampling import RewardTerm, Sampling
from cosmos_ray.config.sections import OnlineRecipe
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Batch, Metrics, prefixed
from cosmos_ray.protocols.roles import RewardSpec, Roles, RoleSpec, RolloutSpec, TrainerSpec
from cosmos_ray.protocols.seeds import seed_for


class Online:
    def __init__(
        self, recipe: OnlineRecipe, reward: tuple[RewardTerm, ...], prompts: int, group_size: int
    ) -> None:
        self._recipe, self._reward, self._group_size = recipe, reward, group_size
        self.rows_per_step = prompts
        self.goal = Goal("val/reward_mean", higher_is_better=True)

    def roles(self) -> dict[str, RoleSpec]:
        recipe = self._recipe
        roles: dict[str, RoleSpec] = {
            "trainer": TrainerSpec.policy(recipe),
            "rollout": RolloutSpec(recipe.rollout, self.rows_per_step * self._group_size),
        }
        if self._reward:
            roles["reward"] = RewardSpec(recipe.reward, self._reward, recipe.rl.log_samples)
        return roles

    def draw(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        """A scored group of completions for each prompt."""
        seed = seed_for(self._recipe.rl.seed, "rollout", step)
        return self._sample(roles, rows, step, self._recipe.rollout, self._group_size, seed)

    def audit(self, roles: Roles, rows: Batch, batch: Batch, metrics: Metrics, step: int) -> None:
        if metrics.get(DOUBTED):
            check_engines(roles, self._recipe, rows, batch, step)

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        settings, sampling = self._recipe.rl.validation, self._recipe.validation_sampling()
        seed, size = seed_for(settings.seed, "validation"), settings.sampling.n_generation
        batch, metrics = self._sample(roles, rows, step, sampling, size, seed)
        mergeable = ("_mean", "_frac", "_count")
        return batch, prefixed("val", {k: v for k, v in metrics.items() if k.endswith(mergeable)})

    def _sample(
        self, roles: Roles, rows: Batch, step: int, sampling: Sampling, size: int, seed: int
    ) -> tuple[Batch, Metrics]:
        batch = roles.rollout().generate(rows, sampling, size, seed)
        batch, metrics = roles.reward().score(batch, step) if self._reward else (batch, {})
        return batch, metrics | {
            "response_len_mean": statistics.fmean(row.cost for row in batch.rows),
            "rollout_truncated_frac": statistics.fmean(row.truncated for row in batch.rows),
        }
