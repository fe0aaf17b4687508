"""What passes between an objective, the trainer and a model family."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from cosmos_ray.protocols.batch import Fields, Row

Sums = dict[str, Tensor]


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass. Per-token tensors are flat: row after row, own tokens only."""

    rows: Sequence[Row]
    fields: Sequence[Fields]
    device: torch.device

    def tensor(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        host = torch.tensor(values, dtype=dtype)
        # From pinned memory the copy does not wait for the kernels already queued.
        if self.device.type == "cuda":
            return host.pin_memory().to(self.device, non_blocking=True)
        return host

    def tokens(self, name: str) -> Tensor:
        """The per-token field `name`."""
        return self.tensor(np.concatenate([fields[name] for fields in self.fields]))

    def spread(self, per_row: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        """Repeat each row's value for each of its tokens."""
        return self.tensor(np.repeat(per_row, [row.cost for row in self.rows]), dtype)

    def loss_mask(self) -> Tensor:
        masks = [np.arange(row.cost) >= row.ignored for row in self.rows]
        return self.tensor(np.concatenate(masks))


@dataclass(frozen=True)
class TokenQuery:
    """Asks a token model about softmax((logits + bias) / temperature) at each own token."""

    temperature: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    entropy: bool = False


@dataclass(frozen=True)
class TokenScores:
    logprobs: Tensor
    entropy: Tensor | None = None


class Objective(Protocol):
    """A pure loss. It never calls a model, and returns sums that are divided once, globally."""

    def count(self, rows: Sequence[Row]) -> float:
        """The divisor of the whole batch's loss."""

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        """The rows worth computing. The others must have no gradient."""

    def inputs(self, micro: MicroBatch) -> Any:
        """What to ask of the model, in its family's terms."""

    def loss(self, outputs: Any, micro: MicroBatch) -> tuple[Tensor, Sums]: ...


class Probe(Protocol):
    """A forward pass without gradients that adds per-token fields to a batch."""

    def inputs(self, micro: MicroBatch) -> Any: ...

    def fields(self, outputs: Any) -> dict[str, Tensor]: ...


class Model(Protocol):
    """A model family's module, built with its parameters on the meta device."""

    library: nn.Module  # the library's own module, whose names checkpoints and engines use
    packs_rows: bool  # whether one forward pass may hold several rows

    def __call__(self, micro: MicroBatch, inputs: Any) -> Any: ...

    def blocks(self) -> Sequence[nn.Module]:
        """The units of sharding, compilation and activation checkpointing."""

    def compile_blocks(self) -> None: ...

    def read_weight(self, name: str, rows: slice) -> Tensor:
        """A range of the first dimension of one stored tensor."""

    def idle_pass(self, tokens: int, device: torch.device) -> Tensor:
        """Run made-up rows through every block, and return a loss whose gradient is zero."""

    def save_assets(self, folder: Path) -> None:
        """Write all that an export needs besides the weights."""
