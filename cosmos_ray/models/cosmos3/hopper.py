"""FlashAttention 3 for sampling, where vLLM's wheel has brought it and the card is a Hopper."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

# Over rows that lie end to end, with the lengths of their queries and of their keys.
Kernel = Callable[[Tensor, Tensor, Tensor, Sequence[int], Sequence[int], bool], Tensor]


@cache
def hopper_kernel(device: torch.device) -> Kernel | None:
    if torch.cuda.get_device_capability(device)[0] != 9:
        return None
    try:
        from vllm.vllm_flash_attn import flash_attn_varlen_func, is_fa_version_supported
    except ImportError:
        return None

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        new: Sequence[int],
        seen: Sequence[int],
        causal: bool,
    ) -> Tensor:
        return flash_attn_varlen_func(
            *(query, key, value),
            *(max(new), _bounds(tuple(new), device), max(seen), _bounds(tuple(seen), device)),
            causal=causal,
            num_splits=1,  # so that a row's result does not depend on the other rows
            fa_version=3,
        )

    return attend if is_fa_version_supported(3) else None


@lru_cache(4096)  # a CUDA graph cannot copy from the host, and reads these as long as it lives
def _bounds(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
