"""Flow-GRPO: sample with random steps, and make those of a group's better samples likelier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator
from torch import Tensor

from cosmos_ray.algorithms.flow import RowMean
from cosmos_ray.algorithms.flow_online import (
    OnlineFlow,
    OnlineFlowRecipe,
    OnlineFlowSettings,
    VelocityProbe,
)
from cosmos_ray.algorithms.noising import AtStep, Noised, states_at
from cosmos_ray.algorithms.policy_loss import MAX_LOG_RATIO, clipped_surrogate
from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.batch import Batch, Metrics, Row, means, merge_metrics, prefixed
from cosmos_ray.protocols.flow_sde import Gaussian, noisy_step
from cosmos_ray.protocols.model import MicroBatch, Sums, summed
from cosmos_ray.protocols.roles import LIVE, START, Roles
from cosmos_ray.protocols.seeds import seed_for


class FlowGRPOSettings(OnlineFlowSettings):
    noise: ClassVar[None] = None  # type: ignore[assignment, misc]  # so it is no key

    noise_level: Annotated[float, Field(gt=0, le=5)] = 0.7
    policy_clip: Annotated[float, Field(gt=0, lt=1)] = 1e-4
    kl_beta: NonNegativeFloat = 0.0
    mini_batch_per_replica: NonNegativeInt = 0

    @model_validator(mode="after")
    def _whole_minibatches(self) -> Self:
        if self.batch_per_replica % (self.mini_batch_per_replica or 1):
            raise ValueError("batch_per_replica must be a multiple of rl.mini_batch_per_replica")
        return self


class FlowGRPORecipe(OnlineFlowRecipe):
    needs_many_steps: ClassVar[bool] = True

    rl: FlowGRPOSettings

    @model_validator(mode="after")
    def _retakable(self) -> Self:
        if self.rollout.guidance != 1:
            raise ValueError(
                "rollout.guidance: the steps that are trained are unguided. "
                "Set rl.validation.sampling.guidance instead"
            )
        if self.rollout.num_steps < 2:
            raise ValueError("rollout.num_steps: the last step is not random, so set 2 or more")
        return self


@dataclass(frozen=True)
class StepLoss(RowMean):
    """One step's share of the loss. As a probe, this notes the log-prob that the ratio is to."""

    inputs: AtStep
    settings: FlowGRPOSettings
    steps: int  # that are random

    def count(self, rows: Sequence[Row]) -> float:
        return len(rows) * self.steps

    def named(self, field: str) -> str:
        return f"{field}_{self.inputs.step}"

    def fields(
        self, outputs: tuple[Tensor, Noised], micro: MicroBatch
    ) -> tuple[dict[str, Sequence[Tensor]], Sums]:
        logprobs = self._logprobs(self._law(*outputs, micro), outputs[1], micro)
        return {self.named("old_logprob"): logprobs.split(1)}, {}

    def loss(self, outputs: tuple[Tensor, Noised], micro: MicroBatch) -> tuple[Tensor, Sums]:
        rl, noised, law = self.settings, outputs[1], self._law(*outputs, micro)
        logprobs, name = self._logprobs(law, noised, micro), self.named("old_logprob")
        old = micro.tokens(name) if name in micro.fields[0] else logprobs.detach()
        ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        advantages = micro.tensor([row.advantage for row in micro.rows])
        losses, clipped = clipped_surrogate(ratio, advantages, rl.policy_clip, rl.policy_clip)
        logged = {"policy_loss": losses, "ratio_mean": ratio, "clip_fraction": clipped}
        if rl.kl_beta:
            start = self._law(micro.tokens(self.named("reference_velocity")), noised, micro)
            logged["kl_loss"] = noised.row_means(((law.mean - start.mean) / law.std).square()) / 2
            losses = losses + rl.kl_beta * logged["kl_loss"]
        return losses.sum(), summed({name: each / self.steps for name, each in logged.items()})

    def _law(self, velocity: Tensor, noised: Noised, micro: MicroBatch) -> Gaussian:
        after = micro.tensor([own["levels"][self.inputs.step + 1] for own in micro.fields])
        scale = self.settings.noise_level
        return noisy_step(noised.x, velocity, noised.level, noised.spread(after), scale)

    def _logprobs(self, law: Gaussian, noised: Noised, micro: MicroBatch) -> Tensor:
        """A mean over a sample's values, so that the clip means the same at any size."""
        return noised.row_means(law.log_density(states_at(self.inputs.step + 1, micro)))


class FlowGRPO(OnlineFlow):
    recipe_type: ClassVar[type[Recipe]] = FlowGRPORecipe

    def __init__(self, recipe: FlowGRPORecipe) -> None:
        super().__init__(recipe, copies=(START,) if recipe.rl.kl_beta else ())
        self.rl, steps = recipe.rl, recipe.rollout.num_steps - 1
        self.losses = [StepLoss(AtStep(step=at), self.rl, steps) for at in range(steps)]

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        order = self.order(step)
        order = replace(order, noise_level=self.rl.noise_level, retaken=order.sampling.num_steps)
        return self.credited(roles, rows, order, LIVE, step)

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics:
        rl, trainer, updates = self.rl, roles.trainer(), []
        size = rl.mini_batch_per_replica or rl.batch_per_replica
        seeds = [seed_for(rl.seed, "minibatch", step, epoch) for epoch in range(rl.epochs)]
        parts = [part.rows for seed in seeds for part in batch.minibatches(size, seed)]
        for loss in self.losses:
            if rl.kl_beta:
                probe = VelocityProbe(loss.inputs, loss.named("reference_velocity"))
                batch, _ = trainer.infer(batch, probe, START)
            # By the trainer, since the clip is too narrow for an engine's other rounding.
            if len(parts) > 1:
                batch, _ = trainer.infer(batch, loss)
        for rows in parts:
            by_step = [trainer.backward(batch.with_rows(rows), loss) for loss in self.losses]
            sums = {name: sum(each[name] for each in by_step) for name in by_step[0]}
            updates.append(prefixed("train", means(sums, len(rows))) | trainer.step(step))
        return merge_metrics(updates) | self.average(roles, step)
