"""The one attention function of both towers: each row sees its text, its past and itself."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cosmos_ray.models.cosmos3.hopper import Kernel, hopper_kernel
from cosmos_ray.models.cosmos3.towers import Heads, Keys
from cosmos_ray.models.soundness import is_sound

# cuDNN's kernel is the fastest, but it is built anew for every pair of lengths.
CUDNN_FROM_TOKENS = 512
_FUSED = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def attend(
    heads: Heads, lengths: Sequence[int], known: Sequence[Sequence[Keys]] | None = None
) -> Tensor:
    """Rows of these lengths lie end to end. Without keys `known` before, they are causal text."""
    if _may_use_hopper(heads.query) and (kernel := sound_hopper_kernel(heads.query.device)):
        return _all_rows(kernel, heads, lengths, known)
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
    def by(kernel: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel([kernel, SDPBackend.MATH], set_priority=True):
            return _one_row(query, key, value)

    return tuple(each for each in _FUSED if not is_sound(each.name, partial(by, each), device))


@cache
def sound_hopper_kernel(device: torch.device) -> Kernel | None:
    if not (kernel := hopper_kernel(device)):
        return None

    def by_it(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return kernel(query, key, value, [len(query)], [len(key)], False)

    return kernel if is_sound("FlashAttention 3", by_it, device) else None


def _may_use_hopper(query: Tensor) -> bool:
    """That kernel has no backward pass."""
    return query.is_cuda and query.dtype == torch.bfloat16 and not torch.is_grad_enabled()


def _all_rows(
    kernel: Kernel, heads: Heads, lengths: Sequence[int], known: Sequence[Sequence[Keys]] | None
) -> Tensor:
    query, key, value = heads[:3]
    if known is None:
        return kernel(query, key, value, lengths, lengths, True).flatten(1)
    own = zip(key.split(list(lengths)), value.split(list(lengths)), strict=True)
    by_row = [[*before, last] for before, last in zip(known, own, strict=True)]
    seen = [sum(len(keys) for keys, _ in row) for row in by_row]
    key, value = map(torch.cat, zip(*(pair for row in by_row for pair in row), strict=True))
    return kernel(query, key, value, lengths, seen, False).flatten(1)


def _one_row(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    if query.is_cuda and query.dtype == torch.float32:  # its fused kernel cannot share keys
        key, value = (s.repeat_interleave(query.shape[1] // s.shape[1], 1) for s in (key, value))
    query, key, value = (states[None].transpose(1, 2) for states in (query, key, value))
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
