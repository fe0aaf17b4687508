"""GRPO over whole episodes: each decision gets its episode's standing among those of one case."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from cosmos_ray.algorithms.advantages import is_informative, with_advantages
from cosmos_ray.algorithms.episodic import DecisionLoss, Episodic
from cosmos_ray.config.policy import EpisodeRecipe, EpisodeSettings
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.batch import Batch, Metrics, Row, group_rows
from cosmos_ray.protocols.roles import Roles


class EpisodeGRPOSettings(EpisodeSettings):
    group_size: Annotated[int, Field(ge=2)] = 8
    unbiased_advantage: bool = False

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.episodes_per_iteration % self.group_size:
            raise ValueError("episodes_per_iteration must be a multiple of rl.group_size")
        return self


class EpisodeGRPORecipe(EpisodeRecipe):
    rl: EpisodeGRPOSettings = EpisodeGRPOSettings()


class EpisodeGRPO(Episodic):
    recipe_type: ClassVar[type[Recipe]] = EpisodeGRPORecipe
    rl: EpisodeGRPOSettings

    def __init__(self, recipe: EpisodeGRPORecipe) -> None:
        super().__init__(recipe, recipe.rl.group_size)

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        episodes, batch, metrics = self.play(roles, rows, step)
        size, normalize = self.rl.group_size, not self.rl.unbiased_advantage
        groups = group_rows(Row(e.order.id, e.order.id // size, reward=e.reward) for e in episodes)
        credit = {row.id: row.advantage for g in groups for row in with_advantages(g, normalize)}
        metrics["train/grpo_informative_group_count"] = sum(map(is_informative, groups))
        return self.credited(batch, [credit[row.group] for row in batch.rows]), metrics

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        return self.descend(roles, batch, DecisionLoss(self.rl), step)
