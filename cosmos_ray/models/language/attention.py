"""The one attention function of packed rows, registered with Transformers."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from cosmos_ray.models.language.packing import Pack
from cosmos_ray.models.soundness import is_sound
from cosmos_ray.parallel.context import Context
from cosmos_ray.protocols.model import MicroBatch
from cosmos_ray.protocols.tokens import Ids

PACKED_ATTENTION = "cosmos_ray_packed"
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Segments(NamedTuple):
    key_index: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    # Empty, and as long as the longest segment: a new size recompiles nothing, a new int would.
    longest_query: Tensor
    longest_key: Tensor
    flash: bool  # whether that kernel is sound on their device

    @classmethod
    def of(cls, pack: Pack, micro: MicroBatch) -> "Segments":
        lengths = pack.query_lengths, pack.key_lengths
        return cls.along(pack.key_index, *lengths, micro, has_flash(micro.device))

    @classmethod
    def along(
        cls, keys: Ids, new: Sequence[int], seen: Sequence[int], micro: MicroBatch, flash: bool
    ) -> "Segments":
        return cls(
            micro.tensor(keys, torch.int64),
            micro.tensor(np.cumsum([0, *new]), torch.int32),
            micro.tensor(np.cumsum([0, *seen]), torch.int32),
            torch.empty(max(2, *new), 0, device=micro.device),
            torch.empty(max(2, *seen), 0, device=micro.device),
            flash,
        )


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: Segments,
    context: Context,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, width] to [1, tokens, heads, width], as Transformers expects."""

    def along_paths(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Through fp32, so that the gradients of a shared token add up in fp32.
        key, value = (
            states.float().index_select(0, segments.key_index).to(query.dtype)
            for states in (key, value)
        )
        return attend_by_segment(query, key, value, segments, scaling)

    by_token = (states[0].transpose(0, 1) for states in (query, key, value))
    return context.attend(along_paths, *by_token)[None], None


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    """The keys and values are those of the segments' paths, end to end."""
    flash = segments.flash and query.dtype != torch.float32
    return (flash_attention if flash else plain_attention)(query, key, value, segments, scale)


@cache
def has_flash(device: torch.device) -> bool:
    def one_row(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        micro = MicroBatch([], [], device)
        row = Segments.along(np.arange(len(key)), [len(query)], [len(key)], micro, True)
        return flash_attention(query, key, value, row, query.shape[-1] ** -0.5)

    return device.type == "cuda" and is_sound("FlashAttention", one_row, device, training=True)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, causal: bool = True
) -> Tensor:
    # With fewer queries than keys, the kernel aligns the causal mask to a segment's last key.
    return varlen_attn(  # type: ignore[return-value]
        query.contiguous(),
        key,
        value,
        segments.query_bounds,
        segments.key_bounds,
        segments.longest_query.shape[0],
        segments.longest_key.shape[0],
        scale=scale,
        window_size=(-1, 0 if causal else -1),
        **_GROUPED,  # type: ignore[arg-type]
    )


@torch.compiler.disable
def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    def split(states: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
        return states.transpose(0, 1)[None].split(bounds.diff().tolist(), dim=2)

    outputs = []
    for queries, keys, values in zip(
        split(query, segments.query_bounds),
        split(key, segments.key_bounds),
        split(value, segments.key_bounds),
        strict=True,
    ):
        new, seen = queries.shape[2], keys.shape[2]
        visible = torch.ones(new, seen, dtype=torch.bool, device=query.device).tril(seen - new)
        outputs.append(
            F.scaled_dot_product_attention(
                queries, keys, values, visible, scale=scale, enable_gqa=True
            )
        )
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
