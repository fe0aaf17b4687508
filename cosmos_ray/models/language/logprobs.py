"""Log-probs of chosen tokens, with only a slice of the logits in memory at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cosmos_ray.protocols.model import MAX_LOGITS, NEVER, TokenScores

Scorer = Callable[..., dict[str, Tensor]]


class Wanted(NamedTuple):
    """What a query asks of every token alike."""

    bias: Tensor
    temperature: Tensor
    entropy: bool
    top_k: int


def score_logits(
    logits: Tensor, targets: Tensor, top_ids: Tensor | None, wanted: Wanted
) -> dict[str, Tensor]:
    logprobs = F.log_softmax((logits.float() + wanted.bias) / wanted.temperature, dim=-1)
    scores = {"logprobs": -F.nll_loss(logprobs, targets, reduction="none")}
    if wanted.entropy:
        scores["entropy"] = -(logprobs.exp() * logprobs).sum(-1)
    if wanted.top_k:
        top_ids = scores["top_ids"] = logprobs.topk(min(wanted.top_k, logits.shape[1])).indices
    if top_ids is not None:
        # One column more stands for the spare ids that a larger model pads its vocabulary with.
        padded, known = F.pad(logprobs, (0, 1), value=NEVER), top_ids.clamp(max=logits.shape[1])
        others = padded.scatter(1, known, NEVER).logsumexp(1, keepdim=True)
        scores["top_logprobs"] = torch.cat([padded.gather(1, known), others], dim=1)
    return scores


def score_hidden(
    hidden: Tensor, targets: Tensor, top_ids: Tensor | None, head: Tensor, wanted: Wanted
) -> dict[str, Tensor]:
    return score_logits(F.linear(hidden, head), targets, top_ids, wanted)


def score_in_chunks(
    hidden: Tensor,
    targets: Tensor,
    top_ids: Tensor | None,
    head: Tensor,
    wanted: Wanted,
    scorer: Scorer = score_hidden,
    keep: bool = False,
) -> TokenScores:
    """`keep` holds the logits for the backward pass, rather than computing them again."""
    chunks = -(-len(targets) * len(head) // MAX_LOGITS[hidden.device.type])
    tops = [None] * chunks if top_ids is None else top_ids.tensor_split(chunks)
    pieces = zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), tops, strict=True)
    scores = []
    for index, piece in enumerate(pieces):
        # The backward pass starts with the last chunk, so that one need not be recomputed.
        if torch.is_grad_enabled() and index < chunks - 1 and not keep:
            scores.append(checkpoint(scorer, *piece, head, wanted, use_reentrant=False))
        else:
            scores.append(scorer(*piece, head, wanted))
    return TokenScores(**{name: torch.cat([part[name] for part in scores]) for name in scores[0]})
