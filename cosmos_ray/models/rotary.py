"""Rotary positions, on states that are [tokens, heads, head width]."""

import torch
from torch import Tensor


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = states.chunk(2, dim=-1)
    return states * cos + torch.cat([-second, first], dim=-1) * sin
