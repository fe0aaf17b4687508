"""What a teacher says of a student's tokens, and the losses that bring the student closer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.algorithms.policy_loss import RATIO_CAP, PolicyObjective
from cosmos_ray.algorithms.sampler_gap import gap_sums
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.protocols.batch import Row
from cosmos_ray.protocols.model import (
    NEVER,
    MicroBatch,
    Sums,
    TokenMean,
    TokenQuery,
    TokenScores,
    summed,
)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Of log-probs over the last dimension. 0 is KL(T||S), 1 is KL(S||T), and between is JSD."""

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
    return (1 - beta) * kl(teacher, mixture) + beta * kl(student, mixture)


def chunk_credit(student: np.ndarray, teacher: np.ndarray, chunks: np.ndarray) -> np.ndarray:
    """Share each chunk's log-ratio among its tokens, by their part of the student's log-prob."""
    surprise = np.maximum(-student.astype(np.float64), 1e-12)
    total = np.bincount(chunks + 1, surprise)[chunks + 1]
    return np.where(chunks < 0, 0.0, (teacher + total) * surprise / total)


def prefix_weights(gap: Tensor, rows: Sequence[Row]) -> Tensor:
    """How much likelier the tokens before each one are now than when a stale row was sampled.

    Bounded on both sides, since a product of many ratios would let long rows fade out.
    """
    pieces = zip(rows, gap.split([row.cost for row in rows]), strict=True)
    before = torch.cat([(own.cumsum(0) - own) * (row.age > 0) for row, own in pieces])
    return before.exp().clamp(1 / RATIO_CAP, RATIO_CAP)


@dataclass(frozen=True)
class TeacherProbe:
    """Stores the teacher's top tokens or, if it has another tokenizer, each token's credit."""

    sampling: Sampling
    top_k: int  # 0 for another tokenizer

    def inputs(self, micro: MicroBatch) -> TokenQuery:
        bias = self.sampling.logit_bias if self.top_k else {}
        return TokenQuery(self.sampling.temperature, bias, top_k=self.top_k)

    def fields(self, outputs: TokenScores, micro: MicroBatch) -> tuple[dict[str, Tensor], Sums]:
        if outputs.chunks is None:
            assert outputs.top_ids is not None and outputs.top_logprobs is not None
            return {"teacher_ids": outputs.top_ids, "teacher_logprobs": outputs.top_logprobs}, {}
        costs = [row.cost for row in micro.rows]
        by_row = zip(
            micro.fields,
            outputs.logprobs.cpu().split(costs),
            outputs.chunks.cpu().split(costs),
            strict=True,
        )
        own = "old_logprobs" if "old_logprobs" in micro.fields[0] else "sampler_logprobs"
        credits = [chunk_credit(f[own], t.numpy(), c.numpy()) for f, t, c in by_row]
        credit = micro.tensor(np.concatenate(credits))
        return {"teacher_credit": credit}, summed(
            {"credit": credit, "aligned": outputs.chunks >= 0}
        )


@dataclass(frozen=True)
class DirectLoss(TokenMean):
    """The divergence itself, over the teacher's top tokens and one class for all the others."""

    sampling: Sampling
    beta: float

    def inputs(self, micro: MicroBatch) -> TokenQuery:
        ids = micro.tokens("teacher_ids", torch.int64)
        return TokenQuery(self.sampling.temperature, self.sampling.logit_bias, top_ids=ids)

    def per_token(self, outputs: TokenScores, micro: MicroBatch) -> Tensor:
        assert outputs.top_logprobs is not None
        student, teacher = outputs.top_logprobs, micro.tokens("teacher_logprobs")
        among_others = student == NEVER  # the spare ids of a larger teacher
        among_others[:, -1] = True
        others = teacher.masked_fill(~among_others, NEVER).logsumexp(1, keepdim=True)
        teacher = torch.cat([teacher.masked_fill(among_others, NEVER)[:, :-1], others], dim=1)
        return divergence(student, teacher, self.beta)

    def loss(self, outputs: TokenScores, micro: MicroBatch) -> tuple[Tensor, Sums]:
        divergences = self.per_token(outputs, micro)
        gap = outputs.logprobs.detach() - micro.tokens("sampler_logprobs")
        sums = summed(gap_sums(gap, micro) | {"opd_divergence_mean": divergences})
        if any(row.age for row in micro.rows):
            # A divergence depends on what came before the token, and not on which was drawn.
            divergences = divergences * prefix_weights(gap, micro.rows)
        return divergences.sum(), sums


@dataclass(frozen=True)
class PenalizedPolicyLoss(PolicyObjective):
    """The clipped surrogate, whose advantage falls with the distance from the teacher."""

    coefficient: float = 1.0
    direct: DirectLoss | None = None  # None for a teacher with another tokenizer

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        return rows

    def inputs(self, micro: MicroBatch) -> TokenQuery:
        return self.direct.inputs(micro) if self.direct else super().inputs(micro)

    def advantages(self, outputs: TokenScores, micro: MicroBatch) -> tuple[Tensor, Sums]:
        # The divergence keeps its gradient; the credit has none.
        distance = (
            self.direct.per_token(outputs, micro)
            if self.direct
            else -micro.tokens("teacher_credit")
        )
        advantages = super().advantages(outputs, micro)[0] - self.coefficient * distance
        return advantages, {"opd_divergence_mean": distance, "opd_advantage_mean": advantages}
