"""A dense decoder over its library's norms and rotary table, with fewer and larger products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cosmos_ray.models.compilation import compile_for_any_length
from cosmos_ray.models.fp8 import Fp8Linear
from cosmos_ray.models.rotary import rotated
from cosmos_ray.parallel.sharding import allocate

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # by layer: queries, keys and values
Loaders = dict[int, Callable[[Tensor], object]]  # by the id of the library's parameter


class Block(nn.Module):
    def __init__(self, layer: Any, stacked: Callable[..., nn.Module]) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        inward = attention.q_proj, attention.k_proj, attention.v_proj
        self.heads = [each.out_features // attention.head_dim for each in inward]
        self.norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.q_norm = getattr(attention, "q_norm", nn.Identity())
        self.k_norm = getattr(attention, "k_norm", nn.Identity())
        self.qkv, self.out = stacked(*inward), stacked(attention.o_proj)
        self.gate_up, self.down = stacked(mlp.gate_proj, mlp.up_proj), stacked(mlp.down_proj)
        self.activation = mlp.act_fn


# Each half leaves its last sum to the next one's norm, where it costs no kernel.
def project(
    block: Block, hidden: Tensor, added: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    hidden = hidden + added
    heads = block.qkv(block.norm(hidden)).unflatten(1, (-1, cos.shape[-1]))
    query, key, value = heads.split(block.heads, dim=1)
    query, key = block.q_norm(query), block.k_norm(key)
    return hidden, rotated(query, cos, sin), rotated(key, cos, sin), value


def finish(block: Block, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
    hidden = hidden + block.out(attended.flatten(1))
    gate, up = block.gate_up(block.mlp_norm(hidden)).chunk(2, dim=1)
    return hidden, block.down(block.activation(gate) * up)


class Decoder:
    def __init__(self, library: Any, device: torch.device, length: int, fp8: bool) -> None:
        """`library` is frozen, and on the meta device. All weights start as zeros."""
        named, self._inner = dict(library.named_parameters()), library.get_decoder()
        loaders: Loaders = {}
        stacked = partial(_stacked, device=device, fp8=fp8, loaders=loaders)
        self.blocks = [Block(layer, stacked) for layer in self._inner.layers]
        allocate(library, device, absent={name for name, p in named.items() if id(p) in loaders})
        self.loaders = {name: loaders.get(id(p)) or p.zero_().copy_ for name, p in named.items()}
        self.head = library.get_output_embeddings()
        places = torch.arange(length, device=device)[None]
        self._rope = torch.stack(self._inner.rotary_emb(self.head.weight, places))[:, 0, :, None]
        self._halves: Sequence[Callable[..., Any]] = project, finish

    def compile(self) -> None:
        self._halves = [
            compile_for_any_length(half, lambda _, *tensors: [(each, 0) for each in tensors])
            for half in (project, finish)
        ]

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The last hidden states, ready for the head."""
        (before, after), hidden = self._halves, self._inner.embed_tokens(tokens)
        added, (cos, sin) = torch.zeros_like(hidden), (each[positions] for each in self._rope)
        for layer, block in enumerate(self.blocks):
            hidden, *heads = before(block, hidden, added, cos, sin)
            hidden, added = after(block, hidden, attend(layer, *heads))
        return self._inner.norm(hidden + added)


def _stacked(*layers: nn.Linear, device: torch.device, fp8: bool, loaders: Loaders) -> nn.Module:
    """Layers that read the same input, as one. `loaders` learns where their weights go."""
    inputs, outputs = layers[0].in_features, sum(layer.out_features for layer in layers)

    def zeros(*shape: int) -> nn.Parameter:
        return nn.Parameter(layers[0].weight.new_zeros(shape, device=device), False)

    bias = None if layers[0].bias is None else zeros(outputs)
    whole: Any
    if fp8:
        whole = Fp8Linear(inputs, outputs, bias, device)
    else:
        whole = nn.Linear(inputs, outputs, device="meta")
        whole.weight, whole.bias = zeros(outputs, inputs), bias
    start = 0
    for layer in layers:
        rows = slice(start, start := start + layer.out_features)
        load = partial(whole.load, rows=rows) if fp8 else whole.weight[rows].copy_
        loaders[id(layer.weight)] = load
        if bias is not None:
            loaders[id(layer.bias)] = bias[rows].copy_
    return whole
