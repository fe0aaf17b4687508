"""The token family: any Transformers language or vision-language model."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from cosmos_ray.models.compilation import compile_for_any_length
from cosmos_ray.models.language.foreign import Retokenizer
from cosmos_ray.models.language.logprobs import (
    Scorer,
    Wanted,
    score_hidden,
    score_in_chunks,
    score_logits,
)
from cosmos_ray.models.language.packed import packed_states, prepare_for_packs, varying_in_block
from cosmos_ray.models.language.pictures import GRID_TYPES, TILE_TYPES
from cosmos_ray.models.language.stock import stock_outputs
from cosmos_ray.models.language.tokenizer import Tokenizer
from cosmos_ray.models.library import empty_model, sees
from cosmos_ray.models.stored import StoredWeights
from cosmos_ray.protocols.batch import Fields, Row
from cosmos_ray.protocols.model import MicroBatch, TokenQuery, TokenScores, ValueQuery, Values
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.protocols.tokens import TokenRow

# The other kinds depend on the longest row of a pass.
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")
_UNCOMPILED = ("qwen3_moe", "qwen3_vl_moe_text", "qwen3_5_text")  # shapes follow the data


class LanguageModel(nn.Module):
    # Decoders whose tokens meet only where packing keeps rows apart, and whose logits are a plain
    # product with the head.
    packable: ClassVar[tuple[str, ...]] = (
        *("llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text", "cosmos3_edge_text"),
        *_UNCOMPILED,
    )

    def __init__(self, folder: Path, spec: TrainerSpec) -> None:
        super().__init__()
        self.library = library = empty_model(folder)
        self.stored = StoredWeights(empty_model(folder), folder)
        self._folder, self._spec = folder, spec
        self._scorer: Scorer = score_hidden
        self._retokenizer = spec.foreign and Retokenizer(spec.model, *spec.foreign)
        self.packs_rows = self._can_pack(library.config)
        if self.packs_rows:
            prepare_for_packs(library)
        if sees(library.config):
            library.get_input_embeddings().register_forward_hook(self._involve_vision)
        if spec.value_head:
            head = library.get_output_embeddings()
            head.requires_grad_(head.weight is library.get_input_embeddings().weight)
            library.value_head = nn.Linear(head.in_features, 1, device="meta")

    def prepare(self, fields: Fields, device: torch.device) -> Fields:
        return fields

    def blocks(self) -> Sequence[nn.Module]:
        """The decoder's. The vision tower is gathered with the embeddings, used or not."""
        return _layers(self.library.get_decoder())

    def compile_blocks(self) -> None:
        if not self.packs_rows:
            return
        self._scorer = compile_for_any_length(
            score_hidden, lambda *args: [(t, 0) for t in args[:3] if t is not None]
        )
        if self.library.config.get_text_config().model_type not in _UNCOMPILED:
            for block in self.blocks():
                block.forward = compile_for_any_length(block.forward, varying_in_block)

    def checkpoint_activations(self) -> None:
        for layer in _layers(self.library):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def read_weight(self, name: str, rows: slice) -> Tensor:
        if name.startswith("value_head."):
            return torch.zeros(self.library.get_parameter(name).shape)[rows]
        return self.stored.read(name, rows)

    def save_assets(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if sees(self.library.config):
            from cosmos_ray.models.language.processor import Processor

            Processor(self._folder, self._spec.model.media).save(folder)
        else:
            Tokenizer(self._folder).library.save_pretrained(folder)
        for name in ("config.json", "generation_config.json"):
            if (self._folder / name).is_file():
                shutil.copyfile(self._folder / name, folder / name)

    def forward(self, micro: MicroBatch, query: TokenQuery | ValueQuery) -> TokenScores | Values:
        if isinstance(query, ValueQuery):
            return self._values(micro)
        if self._retokenizer:
            return self._retokenizer.score(micro, partial(self._scores, query=query))
        return self._scores(micro, query)

    def idle_pass(self, tokens: int, device: torch.device) -> Tensor:
        count = 4 if self.packs_rows else 1
        length = max(tokens // 8, 2)
        rows = [Row(id=row, group=0, shared=length, cost=length + row) for row in range(count)]
        fields = [
            {"prompt_ids": np.zeros(length, np.int64), "token_ids": np.full(row.cost, row.id)}
            for row in rows
        ]
        micro = MicroBatch(rows, fields, device)
        if self._spec.value_head:
            return self(micro, ValueQuery()).before.sum() * 0
        return self(micro, TokenQuery()).logprobs.sum() * 0

    def _scores(self, micro: MicroBatch, query: TokenQuery) -> TokenScores:
        head = self.library.get_output_embeddings().weight
        bias = np.zeros(len(head), np.float32)
        bias[list(query.logit_bias)] = list(query.logit_bias.values())
        wanted = Wanted(
            micro.tensor(bias), micro.tensor([query.temperature]), query.entropy, query.top_k
        )
        targets = micro.tokens("token_ids", torch.int64)
        (outputs,) = self._read(micro, self.library, offsets=[-1])
        if self.packs_rows:
            return score_in_chunks(outputs, targets, query.top_ids, head, wanted, self._scorer)
        return TokenScores(**score_logits(outputs, targets, query.top_ids, wanted))

    def _values(self, micro: MicroBatch) -> Values:
        head = self.library.value_head
        states = self._read(micro, self.library.base_model, offsets=[-1, 0])
        return Values(
            *(F.linear(own.float(), head.weight.float(), head.bias.float())[:, 0] for own in states)
        )

    def _read(self, micro: MicroBatch, stock: nn.Module, offsets: list[int]) -> list[Tensor]:
        """At each offset from the own tokens: a pack's hidden states, or else `stock`'s output."""
        rows = [TokenRow.of(fields) for fields in micro.fields]
        lengths = [len(row.ids) + max(offsets) for row in rows]
        if self.packs_rows:
            share = self._spec.settings.share_prefixes
            outputs, paths = packed_states(self.library, rows, lengths, micro, share)
        else:
            outputs, paths = stock_outputs(stock, rows, lengths, micro.device)
        places = [
            np.concatenate([path[row.own + offset] for row, path in zip(rows, paths, strict=True)])
            for offset in offsets
        ]
        return [outputs.index_select(0, micro.tensor(at, torch.int64)) for at in places]

    def _involve_vision(self, _: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        """Add nothing times every vision weight: then all ranks reduce the same gradients."""
        if not torch.is_grad_enabled():
            return embeddings
        decoder = self.library.get_decoder()
        towers = [part for part in self.library.base_model.children() if part is not decoder]
        firsts = [p.flatten()[0] for part in towers for p in part.parameters() if p.requires_grad]
        return embeddings + 0 * torch.stack(firsts).sum().to(embeddings) if firsts else embeddings

    def _can_pack(self, config: Any) -> bool:
        text = config.get_text_config()
        return (
            (not sees(config) or config.model_type in GRID_TYPES + TILE_TYPES)
            and text.model_type in self.packable
            and not getattr(text, "sliding_window", None)
            and text.rope_parameters["rope_type"] in _FIXED_ROPE
        )


def _layers(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, GradientCheckpointingLayer)]
