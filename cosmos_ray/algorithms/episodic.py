"""What the algorithms that learn from a simulator's episodes have in common."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from cosmos_ray.algorithms.flow import RowMean
from cosmos_ray.algorithms.policy_loss import (
    MAX_LOG_RATIO,
    RATIO_CAP,
    clipped_surrogate,
)
from cosmos_ray.config.policy import EpisodeRecipe, EpisodeSettings
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import (
    Batch,
    Metrics,
    Row,
    Transcript,
    means,
    merge_metrics,
    prefixed,
)
from cosmos_ray.protocols.episodes import Episode, Order
from cosmos_ray.protocols.model import MicroBatch, Sums, summed
from cosmos_ray.protocols.policy import Retake, Retaken
from cosmos_ray.protocols.roles import (
    PolicyRolloutSpec,
    Roles,
    RoleSpec,
    SimulatorSpec,
    TrainerSpec,
)
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.protocols.simulator import Case

SHOWN_FRAMES = 16


@dataclass(frozen=True)
class DecisionProbe:
    """Stores each decision's `old_logprobs`."""

    noise_level: float

    def inputs(self, micro: MicroBatch) -> Retake:
        return Retake(self.noise_level)

    def fields(self, outputs: Retaken, micro: MicroBatch) -> tuple[dict[str, Tensor], Sums]:
        return {"old_logprobs": outputs.logprobs}, {}


@dataclass(frozen=True)
class DecisionLoss(RowMean):
    """The clipped surrogate, against the log-prob that the engine noted.

    Given `old_logprobs` it is clipped against those, and weighted by their ratio to the engine's.
    """

    settings: EpisodeSettings

    def inputs(self, micro: MicroBatch) -> Retake:
        return Retake(self.settings.noise_level)

    def loss(self, outputs: Retaken, micro: MicroBatch) -> tuple[Tensor, Sums]:
        clip, dual = self.settings.policy_clip, self.settings.dual_clip
        noted = micro.tensor([own["logprob"] for own in micro.fields])
        old = micro.tokens("old_logprobs") if "old_logprobs" in micro.fields[0] else noted
        gap = outputs.logprobs - noted
        ratio = (outputs.logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        advantages = micro.tensor([row.advantage for row in micro.rows])
        losses, clipped = clipped_surrogate(ratio, advantages, clip, clip, dual)
        losses = losses * (old - noted).exp().clamp(max=RATIO_CAP)
        logged = {"ratio_mean": ratio, "clip_fraction": clipped, "logprob_gap_mean": gap.abs()}
        return losses.sum(), summed(logged | {"policy_loss": losses})


class Episodic:
    def __init__(self, recipe: EpisodeRecipe, group_size: int = 1) -> None:
        self._recipe, self.rl, self._group_size = recipe, recipe.rl, group_size
        self.rows_per_step = recipe.rl.episodes_per_iteration // group_size
        world = recipe.simulator.model_dump(include={"name", "args", "max_steps"})
        self.goal = Goal("val/success_rate", higher_is_better=True, scale=(world,))

    def roles(self) -> dict[str, RoleSpec]:
        recipe = self._recipe
        return {
            "trainer": replace(TrainerSpec.policy(recipe), robot=recipe.policy),
            "simulator": SimulatorSpec(recipe.simulator),
            "rollout": PolicyRolloutSpec(recipe.rollout),
        }

    def play(
        self, roles: Roles, rows: Batch, step: int, looks_last: bool = False
    ) -> tuple[list[Episode], Batch, Metrics]:
        """A group of episodes from each case. Their ids, over the group's size, are its row's."""
        size, rl = self._group_size, self.rl
        orders = [
            Order(key, case, seed_for(rl.seed, "episode", key), looks_last=looks_last)
            for row, case in _cases(rows)
            for key in range(row.id * size, (row.id + 1) * size)
        ]
        episodes, batch = roles.policy_rollout().play(orders, rl.noise_level, f"step {step}")
        metrics = _outcomes(episodes, len(orders)) | {"decision_count": len(batch.rows)}
        return episodes, batch, prefixed("train", metrics)

    def credited(self, batch: Batch, advantages: Sequence[float]) -> Batch:
        """Each decision becomes a group of its own, so that minibatches mix the episodes."""
        weights = [1.0] * len(batch.rows)
        if self.rl.mean_by_episode:
            episodes = batch.groups()
            weights = [len(weights) / len(episodes) / len(own) for own in episodes for _ in own]
        each = zip(batch.rows, advantages, weights, strict=True)
        return batch.with_rows(replace(r, group=r.id, advantage=a * w) for r, a, w in each)

    def descend(self, roles: Roles, batch: Batch, objective: DecisionLoss, step: int) -> Metrics:
        rl, trainer, updates = self.rl, roles.trainer(), []
        if any(row.age for row in batch.rows):  # or the last step would have used up the clip
            batch, _ = trainer.infer(batch, DecisionProbe(rl.noise_level))
        # Of like sizes: a short last minibatch would make a step of noise.
        size = -(-len(batch.rows) // max(round(len(batch.rows) / rl.minibatch_size), 1))
        for epoch in range(rl.ppo_epochs):
            for part in batch.minibatches(size, seed_for(rl.seed, "minibatch", step, epoch)):
                sums = trainer.backward(part, objective)
                updates.append(prefixed("train", means(sums, len(part.rows))) | trainer.step(step))
        gap = "train/logprob_gap_mean"  # between engine and trainer, before the weights move
        return merge_metrics(updates) | {gap: updates[0][gap]}

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        settings = self.rl.validation
        orders = [Order(r.id, c, settings.seed, r.id < settings.shown) for r, c in _cases(rows)]
        episodes, _ = roles.policy_rollout().play(orders, 0.0, "validating")
        films = [(each, each.kept("film")) for each in episodes if each.order.filmed]
        shown = [
            Transcript(
                each.last.prompt, "", None, each.reward, film[:: 1 + len(film) // SHOWN_FRAMES]
            )
            for each, film in films
            if film is not None
        ]
        return Batch(transcripts=tuple(shown)), prefixed("val", _outcomes(episodes, len(orders)))


def _cases(rows: Batch) -> list[tuple[Row, Case]]:
    fields = rows.fetch(rows.rows)
    return [(row, fields[row.id]["case"]) for row in rows.rows]


def _outcomes(episodes: Sequence[Episode], ordered: int) -> Metrics:
    """An episode that the simulator lost is in none of the means."""
    return {
        "success_rate": statistics.fmean(each.last.success for each in episodes),
        "reward_mean": statistics.fmean(each.reward for each in episodes),
        "episode_steps_mean": statistics.fmean(each.last.steps for each in episodes),
        "episode_count": len(episodes),
        "simulator_error_count": ordered - len(episodes),
    }
