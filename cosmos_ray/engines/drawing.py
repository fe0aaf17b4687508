"""From logits to tokens, by the inverse of their distribution. Nothing here waits for the card."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from cosmos_ray.config.sampling import Sampling
from cosmos_ray.engines.base import Request

STRETCH = 1024  # tokens. A draw finds its stretch first, since a running sum over all is slow
_BELOW_ONE = 1 - 2**-40


def uniforms_of(request: Request, count: int) -> NDArray[np.float64]:
    """One for each place in the completion, whatever else is in its batch."""
    return np.random.default_rng(request.seed).random(count)


def is_plain(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and not sampling.top_k and sampling.top_p == 1


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-prob, from fp32 logits that have their bias and penalties."""
    logits = logits / (sampling.temperature or 1.0)
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    if sampling.temperature:
        return draw_scaled(logits, uniform)
    largest, tokens = logits.max(-1)
    return tokens, largest - logits.logsumexp(-1)


def draw_scaled(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    padded = F.pad(logits, (0, -logits.shape[1] % STRETCH), value=-torch.inf)
    stretches = padded.unflatten(1, (-1, STRETCH))
    masses = stretches.logsumexp(-1)
    stretch, within = _invert(masses, uniform)
    chosen = stretches.gather(1, stretch[..., None].expand(-1, 1, STRETCH))[:, 0]
    place, _ = _invert(chosen, within)
    return (stretch * STRETCH + place)[:, 0], chosen.gather(1, place)[:, 0] - masses.logsumexp(-1)


def _invert(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each row's draw falls into, and how far into it."""
    shares = (logits - logits.amax(-1, keepdim=True)).exp().double()
    ends = shares.cumsum(-1)
    point = uniform[:, None] * ends[:, -1:]
    entry = (ends <= point).sum(-1, keepdim=True).clamp(max=logits.shape[1] - 1)
    within = 1 - (ends.gather(1, entry) - point) / shares.gather(1, entry)
    return entry, within[:, 0].clamp(0, _BELOW_ONE)
