"""On new cards, an attention kernel has been known to run without complaint and return noise."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

QUERIES, KEYS, WIDTH = 192, 320, 128
_HEADS, _KEY_HEADS, _TOLERANCE = 8, 2, 0.03


def is_sound(
    name: str, attend: Callable[..., Tensor], device: torch.device, training: bool = False
) -> bool:
    """`attend` takes one row, as [tokens, heads, width]. In `training` it is causal, and learns."""
    seeded = torch.Generator().manual_seed(0)
    sizes = (QUERIES, _HEADS), (KEYS, _KEY_HEADS), (KEYS, _KEY_HEADS), (QUERIES, _HEADS)
    *states, pull = (torch.randn(*size, WIDTH, generator=seeded).bfloat16() for size in sizes)

    def results(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        with torch.set_grad_enabled(training):
            output = function(*(each.requires_grad_(training) for each in inputs)).view_as(pull)
            back = torch.autograd.grad(output, inputs, pull.to(output)) if training else ()
        return [each.detach().float().cpu() for each in (output, *back)]

    expected = results(partial(_by_hand, causal=training), [each.float() for each in states])
    try:
        pairs = zip(results(attend, [each.to(device) for each in states]), expected, strict=True)
        if all((found - right).norm() < _TOLERANCE * right.norm() for found, right in pairs):
            return True
        why = "gives wrong numbers"
    except RuntimeError as error:
        why = f"fails ({str(error).splitlines()[0]})"
    logging.getLogger(__name__).warning("%s %s on this card, so a slower kernel runs.", name, why)
    return False


def _by_hand(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    key, value = (each.repeat_interleave(_HEADS // _KEY_HEADS, 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * WIDTH**-0.5
    if causal:
        scores = scores + torch.full((QUERIES, KEYS), -torch.inf).triu(KEYS - QUERIES + 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
