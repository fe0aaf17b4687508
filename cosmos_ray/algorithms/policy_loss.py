"""The clipped policy-gradient surrogate, with its KL, entropy and sampler corrections."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from cosmos_ray.algorithms.sampler_gap import SamplerCheck, checked_means, gap_sums
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.protocols.batch import Metrics, Row
from cosmos_ray.protocols.model import MicroBatch, Sums, TokenQuery, TokenScores, summed

MAX_LOG_RATIO, MAX_SEQUENCE_LOG_RATIO = 20.0, 10.0
RATIO_CAP = 2.0  # of an importance weight


class PolicyLossSettings(SamplerCheck):
    loss_type: Literal[
        "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-fixed"
    ] = "token-mean"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    epsilon_low: Annotated[float, Field(ge=0, lt=1)] = 0.2
    epsilon_high: NonNegativeFloat = 0.2
    lower_bound_ratio: NonNegativeFloat = 3.0
    kl_beta: NonNegativeFloat = 0.0
    kl_coeff_clamp: PositiveFloat | None = None
    entropy_coef: NonNegativeFloat = 0.0
    sampler_ratio_cap: Annotated[float, Field(ge=1)] | None = RATIO_CAP
    skip_zero_advantage: bool = True

    @model_validator(mode="after")
    def _coherent_loss(self) -> Self:
        if self.kl_coeff_clamp and not self.kl_beta:
            raise ValueError("kl_coeff_clamp has no effect unless rl.kl_beta is above 0")
        if 0 < self.lower_bound_ratio <= 1:
            raise ValueError("lower_bound_ratio must be above 1, or 0 to turn the dual clip off")
        return self


@dataclass(frozen=True)
class LogprobProbe:
    """Stores each token's log-prob, under the sampling temperature, as the field `name`."""

    name: str
    sampling: Sampling = field(default_factory=Sampling)

    def inputs(self, micro: MicroBatch) -> TokenQuery:
        return TokenQuery(self.sampling.temperature, self.sampling.logit_bias)

    def fields(self, outputs: TokenScores, micro: MicroBatch) -> tuple[dict[str, Tensor], Sums]:
        return {self.name: outputs.logprobs}, {}


@dataclass(frozen=True)
class PolicyObjective:
    """Reads `sampler_logprobs`, and where they apply `old_logprobs` and `reference_logprobs`."""

    settings: PolicyLossSettings
    sampling: Sampling
    whole_groups: ClassVar[bool] = False

    def count(self, rows: Sequence[Row]) -> float:
        if self.settings.loss_type == "token-mean":
            return sum(row.trained for row in rows)
        sequences = sum(row.trained > 0 for row in rows)
        fixed = self.settings.loss_type == "seq-mean-token-sum-fixed"
        return sequences * (self.sampling.max_tokens if fixed else 1)

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        settings = self.settings
        if settings.kl_beta or settings.entropy_coef or not settings.skip_zero_advantage:
            return rows
        kept = [row for row in rows if row.advantage and row.trained]
        # An engine with broken weights earns only tied rewards: keep a row of each to expose it.
        longest = {row.engine: row for row in sorted(rows, key=lambda row: row.cost)}
        heard = {row.engine for row in kept}
        return kept + [row for engine, row in longest.items() if engine not in heard]

    def inputs(self, micro: MicroBatch) -> TokenQuery:
        entropy = self.settings.entropy_coef > 0
        return TokenQuery(self.sampling.temperature, self.sampling.logit_bias, entropy)

    def advantages(self, outputs: TokenScores, micro: MicroBatch) -> tuple[Tensor, Sums]:
        """Of each token, with any per-token values whose means are to be logged."""
        return micro.spread([row.advantage for row in micro.rows]), {}

    def loss(self, outputs: TokenScores, micro: MicroBatch) -> tuple[Tensor, Sums]:
        settings, logprobs, mask = self.settings, outputs.logprobs, micro.loss_mask()
        updated = "old_logprobs" in micro.fields[0]
        old = micro.tokens("old_logprobs") if updated else logprobs.detach()
        advantages, logged = self.advantages(outputs, micro)
        log_ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        if settings.importance_sampling_level == "sequence":
            log_ratio = _row_means(log_ratio.detach() * mask, micro) + logprobs - logprobs.detach()
            log_ratio = log_ratio.clamp(max=MAX_SEQUENCE_LOG_RATIO)
        bounds = settings.epsilon_low, settings.epsilon_high, settings.lower_bound_ratio
        losses, clipped = clipped_surrogate(log_ratio.exp(), advantages, *bounds)

        gap = (old - micro.tokens("sampler_logprobs")).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        if settings.sampler_ratio_cap:
            losses = losses * gap.exp().clamp(max=settings.sampler_ratio_cap)
        sums = logged | gap_sums(gap, micro) | {"clip_frac": clipped * mask}
        if settings.kl_beta:
            kl = kl_penalty(logprobs, micro.tokens("reference_logprobs"), settings.kl_coeff_clamp)
            losses, sums["kl_mean"] = losses + settings.kl_beta * kl, kl
        if outputs.entropy is not None:
            losses = losses - settings.entropy_coef * outputs.entropy
            sums["entropy_mean"] = outputs.entropy
        if settings.loss_type == "seq-mean-token-mean":
            mask = mask / micro.spread([max(row.trained, 1) for row in micro.rows])
        return (losses * mask).sum(), summed(sums)

    def summarize(self, sums: Metrics) -> Metrics:
        return checked_means(sums, self.settings)


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each loss, and whether the clip decided it. `dual` bounds the ratio of a bad choice."""
    plain, bounded = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    clipped = bounded > plain
    losses = torch.where(clipped, bounded, plain)
    if dual:
        losses = torch.where(advantages < 0, losses.minimum(-advantages * dual), losses)
    return losses, clipped


def kl_penalty(logprobs: Tensor, reference: Tensor, gradient_limit: float | None) -> Tensor:
    """The k3 estimate, e^z - z - 1. The limit bounds its gradient and leaves its value."""
    z = (reference - logprobs.detach()).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    slope = -z.expm1()
    if gradient_limit:
        slope = slope.clamp(-gradient_limit, gradient_limit)
    return z.expm1() - z + slope * (logprobs - logprobs.detach())


def _row_means(values: Tensor, micro: MicroBatch) -> Tensor:
    """Each row's mean over its trained tokens, repeated for each of its tokens."""
    means = micro.row_sums(values) / micro.tensor([max(row.trained, 1) for row in micro.rows])
    return means[micro.spread(range(len(micro.rows)), torch.int64)]
