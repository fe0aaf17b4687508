"""Cosmos3's two towers, each running by itself over Diffusers' modules.

A stock layer runs both in one call. But the text tower is causal and never sees the latents, so
its keys and values can be made once, and the generator can then run without it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from cosmos_ray.models.compilation import compile_for_any_length
from cosmos_ray.models.rotary import rotated

Rope = tuple[Tensor, Tensor]  # cosines and sines, [tokens, 1, head width]


class Heads(NamedTuple):
    """Each is [tokens, heads, head width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    shown_key: Tensor | None = None  # the key that the generator sees, where it is another


Attend = Callable[[Heads], Tensor]
Keys = tuple[Tensor, Tensor]  # and values


def project(block: "Block", hidden: Tensor, cos: Tensor, sin: Tensor) -> Heads:
    normed = block.norm(hidden)
    query, key, value = (
        linear(normed).unflatten(1, (-1, cos.shape[-1])) for linear in (block.q, block.k, block.v)
    )
    key = block.k_norm(key)
    shown = None if block.shown_norm is None else rotated(block.shown_norm(key), cos, sin)
    return Heads(rotated(block.q_norm(query), cos, sin), rotated(key, cos, sin), value, shown)


def finish(block: "Block", hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + block.out(attended)
    return hidden + block.mlp(block.mlp_norm(hidden))


class Block(nn.Module):
    """One tower's half of a layer. All but attention treats tokens alike, and can be compiled."""

    def __init__(self, layer: Any, text: bool) -> None:
        super().__init__()
        self._text = text
        attention, suffix = layer.self_attn, "" if text else "_moe_gen"
        self.norm = getattr(layer, f"input_layernorm{suffix}")
        self.q = attention.to_q if text else attention.add_q_proj
        self.k = attention.to_k if text else attention.add_k_proj
        self.v = attention.to_v if text else attention.add_v_proj
        self.q_norm = attention.norm_q if text else attention.norm_added_q
        self.k_norm = attention.norm_k if text else attention.norm_added_k
        self.shown_norm = attention.k_norm_und_for_gen if text else None
        self.out = attention.to_out if text else attention.to_add_out
        self.mlp_norm = getattr(layer, f"post_attention_layernorm{suffix}")
        self.mlp = getattr(layer, f"mlp{suffix}")
        self.halves: tuple[Callable[..., Heads], Callable[..., Tensor]] = (project, finish)

    def forward(self, hidden: Tensor, rope: Rope, attend: Attend) -> tuple[Tensor, Keys | None]:
        """The text tower's also returns what the generator attends to."""
        before, after = self.halves
        heads = before(self, hidden, *rope)
        shown = heads.key if heads.shown_key is None else heads.shown_key
        keys, attended = (shown, heads.value) if self._text else None, attend(heads)
        del heads, shown  # the MLP needs the room
        return after(self, hidden, attended), keys


class Tower:
    def __init__(self, layers: Sequence[Any], text: bool) -> None:
        self.blocks = [Block(layer, text) for layer in layers]
        # Offloading puts a walk here that brings each block to the card in its turn.
        self.walk: Callable[[Sequence[Block]], Iterator[Block]] = iter

    def compile(self) -> None:
        halves = tuple(
            compile_for_any_length(half, lambda _, *tensors: [(each, 0) for each in tensors])
            for half in (project, finish)
        )
        for block in self.blocks:
            block.halves = halves  # type: ignore[assignment]

    def __call__(
        self, hidden: Tensor, rope: Rope, attend: Callable[[int], Attend]
    ) -> tuple[Tensor, list[Keys]]:
        shown = []
        for depth, block in enumerate(self.walk(self.blocks)):
            hidden, keys = block(hidden, rope, attend(depth))
            shown += [keys] if keys else []
        return hidden, shown
