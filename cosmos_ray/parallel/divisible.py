"""What a model family offers if it can be split by tensors, context and stages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cosmos_ray.config.training import ParallelSettings
from cosmos_ray.parallel.context import ALONE, Context
from cosmos_ray.protocols.model import MicroBatch, Model


@dataclass(frozen=True)
class Anatomy:
    layers: int  # the model's blocks go through these once for each tower
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int = 0  # if it ends in logits

    @classmethod
    def of(cls, config: Any, layers: int, vocabulary: int = 0) -> "Anatomy":
        """What an unusual config does not say is guessed, for the estimate of memory."""

        def size(key: str, usual: int) -> int:
            return given if isinstance(given := getattr(config, key, None), int) else usual

        width, heads = size("hidden_size", 1), size("num_attention_heads", 1)
        inner, keys = size("intermediate_size", 4 * width), size("num_key_value_heads", heads)
        return cls(layers, width, inner, heads, keys, size("head_dim", width // heads), vocabulary)

    def layers_of(self, stage: int, stages: int) -> range:
        return range(self.layers * stage // stages, self.layers * (stage + 1) // stages)

    def objection(self, settings: ParallelSettings) -> str | None:
        tp, cp, pp = settings.tp, settings.cp, settings.pp
        if self.key_heads % tp:
            return f"tp={tp} must divide its {self.key_heads} key heads"
        if self.inner_width % tp:
            return f"tp={tp} must divide the width of its MLP, {self.inner_width}"
        if self.heads % (tp * cp):
            return f"cp={cp} times tp={tp} must divide its {self.heads} attention heads"
        return f"pp={pp} is more than its {self.layers} layers" if pp > self.layers else None


@dataclass(frozen=True)
class Part:
    """What one rank computes of each pass."""

    layers: range
    last: bool = True
    context: Context = ALONE


class Divisible(ABC):
    """A `Model` whose call takes a third argument: the states that the stage before returned.

    Before the last stage it returns its own, [tokens, width].
    """

    anatomy: Anatomy

    def objection(self, settings: ParallelSettings) -> str | None:
        """Why it cannot be split so."""
        return self.anatomy.objection(settings)

    @abstractmethod
    def keep(self, part: Part) -> None:
        """From now on compute only that. `blocks` are then those of its layers."""

    @abstractmethod
    def carried_tokens(self, micro: MicroBatch, inputs: Any) -> int: ...

    @abstractmethod
    def idle_rows(self, tokens: int, device: torch.device) -> tuple[MicroBatch, Any]:
        """The arguments of an idle pass."""

    @abstractmethod
    def idle_loss(self, outputs: Any) -> Tensor: ...


def objection_to(model: Model, settings: ParallelSettings) -> str | None:
    if not settings.splits_passes:
        return None
    if not isinstance(model, Divisible):
        return "its family cannot be split by tp, cp or pp"
    if settings.tp > 1 and any("magnitude" in n for n, _ in model.library.named_parameters()):
        return "DoRA needs the norms of whole weights, which tp splits"
    return model.objection(settings)
