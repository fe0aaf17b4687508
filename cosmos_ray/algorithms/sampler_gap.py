"""The gap between the engines' log-probs and the trainer's, which exposes a failed weight sync."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch import Tensor

from cosmos_ray.config.base import Section
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.config.sections import OnlineRecipe
from cosmos_ray.errors import RunError
from cosmos_ray.protocols.batch import Batch, Metrics
from cosmos_ray.protocols.model import MicroBatch, Sums, TokenMean, TokenQuery, TokenScores, summed
from cosmos_ray.protocols.roles import Roles
from cosmos_ray.protocols.seeds import seed_for

STEADY_TOKENS = 16  # the mean gap of fewer tokens is noisy, and gets a wider limit
TRIAL_COMPLETIONS, TRIAL_TOKENS = 4, 32  # for each engine, and in each completion
DOUBTED = "train/stale_gap_count"


class SamplerCheck(Section):
    max_logprob_gap: PositiveFloat = 0.25


def gap_sums(gap: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
    """The per-token values whose sums `checked_means` reads."""
    size, rows = gap.abs(), micro.rows
    values = {"tokens": torch.ones_like(gap), "logprob_gap_mean": size}
    values["logprob_gap_exp_mean"] = size.exp()
    for engine, stale in {(row.engine, row.age > 0) for row in rows}:
        own = micro.spread([float((row.engine, row.age > 0) == (engine, stale)) for row in rows])
        kind = "stale" if stale else "engine"
        values |= {f"{kind}_tokens/{engine}": own, f"{kind}_gap/{engine}": size * own}
    return values


def checked_means(sums: Metrics, settings: SamplerCheck) -> Metrics:
    """Means over the tokens computed. Stops the run, before the update, if a sync failed.

    Stale rows may differ only because the trainer has moved on. They raise a doubt instead, which
    `check_engines` settles once the step's weights are published.
    """
    limit, tokens = settings.max_logprob_gap, sums["tokens"]
    for engine, gap in _too_wide(sums, "engine", limit).items():
        raise RunError(
            f"The log-probs of the trainer and of rollout rank {engine} "
            f"differ by {gap:.3f} a token, over rl.max_logprob_gap={limit}. That engine "
            "does not hold the trainer's weights, or computes another model. "
            "If rollout.quantization is on, raise the limit or turn that off."
        )
    means = {n: total / tokens for n, total in sums.items() if n.endswith(("_mean", "_frac"))}
    means |= {"loss_avg": sums["loss"], "computed_token_count": tokens}
    doubts = {DOUBTED: len(wide)} if (wide := _too_wide(sums, "stale", limit)) else {}
    return {f"train/{name}": value for name, value in means.items()} | doubts


def check_engines(
    roles: Roles, recipe: OnlineRecipe, prompts: Batch, batch: Batch, step: int
) -> None:
    """Each engine writes a little with the current weights, where staleness explains no gap."""
    length = min(recipe.rollout.max_tokens, TRIAL_TOKENS)
    sampling = recipe.rollout.model_copy(update={"max_tokens": length})
    engines = max(row.engine for row in batch.rows) // recipe.rollout.tensor_parallel_size + 1
    asked = prompts.with_rows(prompts.rows[:engines])
    seed = seed_for(recipe.rl.seed, "trial", step)
    trial = roles.rollout().generate(asked, sampling, TRIAL_COMPLETIONS, seed)
    settings = recipe.rl if isinstance(recipe.rl, SamplerCheck) else SamplerCheck()
    checked_means(roles.trainer().evaluate(trial, _Gap(sampling)), settings)


@dataclass(frozen=True)
class _Gap(TokenMean):
    sampling: Sampling

    def inputs(self, micro: MicroBatch) -> TokenQuery:
        return TokenQuery(self.sampling.temperature, self.sampling.logit_bias)

    def loss(self, outputs: TokenScores, micro: MicroBatch) -> tuple[Tensor, Sums]:
        gap = outputs.logprobs - micro.tokens("sampler_logprobs")
        return gap.abs().sum(), summed(gap_sums(gap, micro))


def _too_wide(sums: Metrics, kind: str, limit: float) -> dict[str, float]:
    """The mean gaps that are over the limit, by engine."""
    wide = {}
    for engine in [name.partition("/")[2] for name in sums if name.startswith(f"{kind}_gap/")]:
        count = sums[f"{kind}_tokens/{engine}"]
        gap = sums[f"{kind}_gap/{engine}"] / count
        if not gap <= limit * max(STEADY_TOKENS / count, 1) ** 0.5:
            wide[engine] = gap
    return wide
