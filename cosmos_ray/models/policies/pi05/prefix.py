"""The keys and values of the pictures and the prompt, which every step of the expert reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.gemma.modeling_gemma import GemmaDecoderLayer


class Seen(NamedTuple):
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Prefix:
    """It stands in for Transformers' cache, which would keep each step's keys for the next."""

    layers: Sequence[Seen]
    mask: Tensor  # added to the actions' scores: [rows, 1, 1, tokens + actions]
    positions: Tensor  # of the actions
    hidden: Tensor  # the last layer's, before its norm
    present: Tensor  # [rows, tokens]

    def update(self, keys: Tensor, values: Tensor, index: int, **_: Any) -> Seen:
        seen = self.layers[index]
        return Seen(torch.cat([seen.keys, keys], 2), torch.cat([seen.values, values], 2))


class _Recorder:
    def update(self, keys: Tensor, values: Tensor, index: int, **_: Any) -> Seen:
        self.seen = Seen(keys, values)
        return self.seen


class PrefixLayer(GemmaDecoderLayer):
    """Returns its keys and values too: FSDP prepares a backward pass only for what is returned."""

    def forward(self, hidden: Tensor, **arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        recorder = _Recorder()
        hidden = super().forward(hidden, cache=recorder, **arguments)
        return hidden, *recorder.seen
