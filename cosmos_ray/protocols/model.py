"""What passes between an objective, the trainer and a model family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from cosmos_ray.protocols.batch import Batch, Example, Fields, Row

Sums = dict[str, Tensor]
NEVER = -1e4  # the log-prob of an id that a model lacks; minus infinity would turn into NaN
MAX_LOGITS = {"cuda": 2**29, "cpu": 2**25}  # that a token model holds at a time


def summed(values: dict[str, Tensor]) -> Sums:
    return {name: each.detach().sum() for name, each in values.items()}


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

    def tokens(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """The per-token field `name`."""
        return self.tensor(np.concatenate([fields[name] for fields in self.fields]), dtype)

    def spread(self, per_row: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        """Repeat each row's value for each of its tokens."""
        return self.tensor(np.repeat(per_row, [row.cost for row in self.rows]), dtype)

    def row_sums(self, per_token: Tensor) -> Tensor:
        row_of = self.spread(range(len(self.rows)), torch.int64)
        return per_token.new_zeros(len(self.rows)).index_add(0, row_of, per_token)

    def loss_mask(self) -> Tensor:
        masks = [np.arange(row.cost) >= row.ignored for row in self.rows]
        return self.tensor(np.concatenate(masks))


@dataclass(frozen=True)
class TokenQuery:
    """Asks a token model about softmax((logits + bias) / temperature) at each own token."""

    temperature: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    entropy: bool = False
    top_k: int = 0  # also about its own likeliest tokens,
    top_ids: Tensor | None = None  # or about these, [tokens, K]


# A model's outputs are tuples, since FSDP finds no tensor in a dataclass to hook its reduction to.
class TokenScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None  # [tokens, K + 1]; the last is all the other tokens together
    # From a model with another tokenizer: the number, within its row, of each token's chunk of
    # text, or -1 where there is none. `logprobs` is then that of the whole chunk.
    chunks: Tensor | None = None


@dataclass(frozen=True)
class ValueQuery:
    """Asks a critic what the text is worth before and after each own token."""


class Values(NamedTuple):
    before: Tensor
    after: Tensor


class Objective(Protocol):
    """A pure loss. It never calls a model, and returns sums that are divided once, globally."""

    whole_groups: ClassVar[bool]  # whether a group's rows must meet in one micro-batch

    def count(self, rows: Sequence[Row]) -> float:
        """The divisor of the whole batch's loss."""

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        """The rows worth computing. The others must have no gradient."""

    def inputs(self, micro: MicroBatch) -> Any:
        """What to ask of the model, in its family's terms."""

    def loss(self, outputs: Any, micro: MicroBatch) -> tuple[Tensor, Sums]: ...


class TokenMean:
    """The base of an objective that weighs all own tokens of all rows alike."""

    whole_groups: ClassVar[bool] = False

    def count(self, rows: Sequence[Row]) -> float:
        return sum(row.cost for row in rows)

    def select(self, rows: Sequence[Row]) -> Sequence[Row]:
        return rows


class Probe(Protocol):
    """A forward pass without gradients that adds fields to a batch: flat by token, or by row."""

    def inputs(self, micro: MicroBatch) -> Any: ...

    def fields(
        self, outputs: Any, micro: MicroBatch
    ) -> tuple[Mapping[str, Tensor | Sequence[Tensor]], Sums]: ...


class Encoder(Protocol):
    """A model family's way from an example to rows."""

    def fits(self, example: Example) -> bool:
        """Decodes no media. Raises for a bad example; false for one that is to be left out."""

    def encode(self, example: Example, key: int) -> Batch:
        """The group `key`: its prompt, a row for each reply, or nothing if it is left out."""


class Model(Protocol):
    """A model family's module, built with its parameters on the meta device."""

    library: nn.Module  # the library's own module, whose names checkpoints and engines use
    packs_rows: bool  # whether one forward pass may hold rows of several groups

    def __call__(self, micro: MicroBatch, inputs: Any) -> Any: ...

    def prepare(self, fields: Fields, device: torch.device) -> Fields:
        """A row's fields after the work that needs a card but no trained weight: a VAE's."""

    def blocks(self) -> Sequence[nn.Module]:
        """The units of sharding and compilation, which every forward pass runs."""

    def compile_blocks(self) -> None: ...

    def checkpoint_activations(self) -> None: ...

    def read_weight(self, name: str, rows: slice) -> Tensor:
        """A range of the first dimension of one stored tensor."""

    def idle_pass(self, tokens: int, device: torch.device) -> Tensor:
        """Run made-up rows through every block, and return a loss whose gradient is zero."""

    def save_assets(self, folder: Path) -> None:
        """Write all that an export needs besides the weights."""


def token_copies(model: Model) -> int:
    """How many times a pass holds each token of a row. A family need not say."""
    return getattr(model, "token_copies", 1)
