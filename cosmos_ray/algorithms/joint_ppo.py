"""Joint PPO: a policy's flow and its value head train together, by chunks of actions."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from cosmos_ray.algorithms.episodic import DecisionLoss, Episodic
from cosmos_ray.algorithms.values import gae
from cosmos_ray.config.base import Fraction
from cosmos_ray.config.policy import EpisodeRecipe, EpisodeSettings
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.batch import Batch, Metrics
from cosmos_ray.protocols.episodes import Episode
from cosmos_ray.protocols.model import MicroBatch, Sums, summed
from cosmos_ray.protocols.policy import Retaken
from cosmos_ray.protocols.roles import Roles, RoleSpec, TrainerSpec


class JointPPOSettings(EpisodeSettings):
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    bootstrap_truncated: bool = True
    value_lr: PositiveFloat = 1e-4
    value_clip: PositiveFloat | None = 0.2
    huber_delta: PositiveFloat = 10.0
    critic_warmup_iterations: NonNegativeInt = 0


class JointPPORecipe(EpisodeRecipe):
    rl: JointPPOSettings = JointPPOSettings()


def advantages_of(episode: Episode, settings: JointPPOSettings) -> list[float]:
    """After an ending nothing follows. After a time limit, the value of the last view may."""
    count = len(episode.rewards)
    last = episode.values[count] if episode.last.truncated and settings.bootstrap_truncated else 0.0
    return gae(episode.rewards, episode.values[:count], last, settings.gamma, settings.gae_lambda)


@dataclass(frozen=True)
class JointLoss(DecisionLoss):
    """A row's `reward` is its return."""

    settings: JointPPOSettings
    acts: bool = True  # or only the value head learns

    def loss(self, outputs: Retaken, micro: MicroBatch) -> tuple[Tensor, Sums]:
        surrogate, sums = super().loss(outputs, micro)
        values, returns = outputs.values, micro.tensor([row.reward for row in micro.rows])
        assert values is not None
        errors = F.huber_loss(values, returns, "none", self.settings.huber_delta)
        if clip := self.settings.value_clip:
            old = micro.tensor([own["value"] for own in micro.fields])
            near = old + (values - old).clamp(-clip, clip)
            errors = errors.maximum(F.huber_loss(near, returns, "none", self.settings.huber_delta))
        return self.acts * surrogate + errors.sum(), sums | summed({"value_loss": errors})


class JointPPO(Episodic):
    recipe_type: ClassVar[type[Recipe]] = JointPPORecipe
    rl: JointPPOSettings

    def roles(self) -> dict[str, RoleSpec]:
        roles = super().roles()
        trainer = roles["trainer"]
        assert isinstance(trainer, TrainerSpec)
        return roles | {"trainer": replace(trainer, value_head=True, value_lr=self.rl.value_lr)}

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        episodes, batch, metrics = self.play(roles, rows, step, self.rl.bootstrap_truncated)
        advantages = np.concatenate([advantages_of(each, self.rl) for each in episodes])
        returns = advantages + np.concatenate([e.values[: len(e.rewards)] for e in episodes])
        pairs = zip(batch.rows, returns.tolist(), strict=True)
        batch = batch.with_rows(replace(row, reward=own) for row, own in pairs)
        spread = advantages.std(ddof=len(advantages) > 1) + 1e-5
        if returns.var():
            metrics["train/value_explained_variance"] = float(1 - advantages.var() / returns.var())
        return self.credited(batch, ((advantages - advantages.mean()) / spread).tolist()), metrics

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        objective = JointLoss(self.rl, acts=step > self.rl.critic_warmup_iterations)
        return self.descend(roles, batch, objective, step)
