"""Log-probs of chosen tokens, with only a slice of the logits in memory at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cosmos_ray.protocols.model import TokenScores

MAX_LOGITS = {"cuda": 2**29, "cpu": 2**25}

Scorer = Callable[..., tuple[Tensor, Tensor | None]]


def score_logits(
    logits: Tensor, targets: Tensor, bias: Tensor, temperature: Tensor, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    logprobs = F.log_softmax((logits.float() + bias) / temperature, dim=-1)
    chosen = -F.nll_loss(logprobs, targets, reduction="none")
    return chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else None


def score_hidden(
    hidden: Tensor, head: Tensor, targets: Tensor, bias: Tensor, temperature: Tensor, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    return score_logits(F.linear(hidden, head), targets, bias, temperature, entropy)


def score_in_chunks(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    bias: Tensor,
    temperature: Tensor,
    entropy: bool,
    scorer: Scorer = score_hidden,
) -> TokenScores:
    chunks = -(-len(targets) * len(head) // MAX_LOGITS[hidden.device.type])
    pieces = list(zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True))
    scores = []
    for index, (states, tokens) in enumerate(pieces):
        arguments = (states, head, tokens, bias, temperature, entropy)
        # The backward pass starts with the last chunk, so that one need not be recomputed.
        if torch.is_grad_enabled() and index < chunks - 1:
            scores.append(checkpoint(scorer, *arguments, use_reentrant=False))
        else:
            scores.append(scorer(*arguments))
    logprobs, entropies = zip(*scores, strict=True)
    return TokenScores(torch.cat(logprobs), torch.cat(entropies) if entropy else None)
