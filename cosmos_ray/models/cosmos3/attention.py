"""The one attention function of both towers: each row sees its text, its past and itself."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cosmos_ray.models.cosmos3.towers import Heads, Keys

# cuDNN's kernel is the fastest, but it is built anew for every pair of lengths.
CUDNN_FROM_TOKENS = 512
_FUSED = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def attend(
    heads: Heads, lengths: Sequence[int], known: Sequence[Sequence[Keys]] | None = None
) -> Tensor:
    """Rows of these lengths lie end to end. Without keys `known` before, they are causal text."""
    outputs = []
    rows = zip(*(states.split(list(lengths)) for states in heads[:3]), strict=True)
    for row, (query, key, value) in enumerate(rows):
        if known is not None:
            key, value = map(torch.cat, zip(*known[row], (key, value), strict=True))
        outputs.append(_one_row(query, key, value, causal=known is None))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def kernels_for(hidden: Tensor, longest: int) -> AbstractContextManager[object]:
    """A context in which `attend` takes the best kernel that is sound on this device."""
    chosen = [SDPBackend.FLASH_ATTENTION]
    if hidden.is_cuda:
        chosen = [k for k in _FUSED if k not in unsound_kernels(hidden.device)]
        if longest < CUDNN_FROM_TOKENS:
            chosen.sort(key=lambda kernel: kernel == SDPBackend.CUDNN_ATTENTION)
    return sdpa_kernel([*chosen, SDPBackend.MATH], set_priority=True)


@cache
def unsound_kernels(device: torch.device) -> tuple[SDPBackend, ...]:
    """On new cards, a kernel has been known to run without complaint and return noise."""
    seeded = torch.Generator().manual_seed(0)
    sizes = ((192, 8), (320, 2), (320, 2))
    query, key, value = (torch.randn(*size, 128, generator=seeded).bfloat16() for size in sizes)
    expected = _one_row(query.float(), key.float(), value.float())
    states = query.to(device), key.to(device), value.to(device)

    def is_wrong(kernel: SDPBackend) -> bool:
        try:
            with sdpa_kernel([kernel, SDPBackend.MATH], set_priority=True):
                return not torch.allclose(_one_row(*states).float().cpu(), expected, atol=0.03)
        except RuntimeError:
            return True

    return tuple(filter(is_wrong, _FUSED))


def _one_row(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    if query.is_cuda and query.dtype == torch.float32:  # its fused kernel cannot share keys
        key, value = (s.repeat_interleave(query.shape[1] // s.shape[1], 1) for s in (key, value))
    query, key, value = (states[None].transpose(1, 2) for states in (query, key, value))
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
