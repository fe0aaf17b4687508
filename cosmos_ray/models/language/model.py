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

from cosmos_ray.config.training import ParallelSettings
from cosmos_ray.models.compilation import compile_for_any_length
from cosmos_ray.models.kinds import DENSE_TYPES, attends_plainly
from cosmos_ray.models.language.foreign import Retokenizer
from cosmos_ray.models.language.logprobs import (
    Scorer,
    Wanted,
    score_hidden,
    score_in_chunks,
    score_logits,
)
from cosmos_ray.models.language.packed import (
    pack_rows,
    packed_states,
    prepare_for_packs,
    varying_in_block,
)
from cosmos_ray.models.language.packing import Pack
from cosmos_ray.models.language.pictures import GRID_TYPES, TILE_TYPES, Picture
from cosmos_ray.models.language.stock import stock_outputs
from cosmos_ray.models.language.tokenizer import Tokenizer
from cosmos_ray.models.library import empty_model, sees
from cosmos_ray.models.stored import StoredWeights
from cosmos_ray.parallel.divisible import Anatomy, Divisible, Part
from cosmos_ray.protocols.batch import Fields, Row
from cosmos_ray.protocols.model import MicroBatch, TokenQuery, TokenScores, ValueQuery, Values
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.protocols.tokens import TokenRow

_UNCOMPILED = ("qwen3_moe", "qwen3_vl_moe_text", "qwen3_5_text")  # shapes follow the data


class LanguageModel(nn.Module, Divisible):
    # Decoders whose tokens meet only where packing keeps rows apart, and whose logits are a plain
    # product with the head.
    packable: ClassVar[tuple[str, ...]] = (
        *DENSE_TYPES,
        *("qwen3_vl_text", "cosmos3_edge_text"),
        *_UNCOMPILED,
    )

    def __init__(self, folder: Path, spec: TrainerSpec) -> None:
        super().__init__()
        self.library = library = empty_model(folder)
        self.stored = StoredWeights(empty_model(folder), folder)
        self._folder, self._spec = folder, spec
        self._scorer: Scorer = score_hidden
        self._recomputes = False
        self._retokenizer = spec.foreign and Retokenizer(spec.model, *spec.foreign)
        text, layers = library.config.get_text_config(), len(_layers(library.get_decoder()))
        self.anatomy = Anatomy.of(text, layers, text.vocab_size * (not spec.value_head))
        self._part = Part(range(layers))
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
        return _layers(self.library.get_decoder())[self._part.layers.start : self._part.layers.stop]

    def objection(self, settings: ParallelSettings) -> str | None:
        if not self.packs_rows:
            return "its rows cannot be packed, so it cannot be split by tp, cp or pp"
        kind = self.library.config.get_text_config().model_type
        if settings.tp > 1 and kind not in LanguageModel.packable:
            return f"tp does not know the blocks of {kind}"
        if self._retokenizer and settings.pp > 1:
            return "a teacher that aligns by text cannot be split by pp"
        return super().objection(settings)

    def keep(self, part: Part) -> None:
        self._part, decoder = part, self.library.get_decoder()
        others = [layer for at, layer in enumerate(_layers(decoder)) if at not in part.layers]
        for module in others + [decoder.norm] * (not part.last):
            module.forward = lambda hidden, *args, **kwargs: hidden

    def carried_tokens(self, micro: MicroBatch, query: TokenQuery | ValueQuery) -> int:
        rows = [TokenRow.of(fields) for fields in micro.fields]
        return self._part.context.share_of(len(self._pack(rows, query)[0].tokens))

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
        self._recomputes = True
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

    def forward(
        self, micro: MicroBatch, query: TokenQuery | ValueQuery, carried: Tensor | None = None
    ) -> TokenScores | Values | Tensor:
        if self._retokenizer and isinstance(query, TokenQuery):
            return self._retokenizer.score(micro, partial(self._answer, query=query))
        return self._answer(micro, query, carried)

    def idle_pass(self, tokens: int, device: torch.device) -> Tensor:
        return self.idle_loss(self(*self.idle_rows(tokens, device)))

    def idle_rows(self, tokens: int, device: torch.device) -> tuple[MicroBatch, Any]:
        count = 4 if self.packs_rows else 1
        length = max(tokens // 8, 2)
        rows = [Row(id=row, group=0, shared=length, cost=length + row) for row in range(count)]
        fields = [
            {"prompt_ids": np.zeros(length, np.int64), "token_ids": np.full(row.cost, row.id)}
            for row in rows
        ]
        query = ValueQuery() if self._spec.value_head else TokenQuery()
        return MicroBatch(rows, fields, device), query

    def idle_loss(self, outputs: TokenScores | Values) -> Tensor:
        return (outputs.before if isinstance(outputs, Values) else outputs.logprobs).sum() * 0

    def _answer(
        self, micro: MicroBatch, query: TokenQuery | ValueQuery, carried: Tensor | None = None
    ) -> Any:
        """From a pack's hidden states, or else from the stock model's output."""
        rows, valuing = [TokenRow.of(own) for own in micro.fields], isinstance(query, ValueQuery)
        if self.packs_rows:
            packed, _ = packing = self._pack(rows, query)
            outputs = packed_states(self.library, rows, packing, micro, self._part, carried)
            if not self._part.last:
                return outputs
            outputs, paths = self._part.context.joined(outputs, len(packed.tokens)), packed.paths
        else:
            stock = self.library.base_model if valuing else self.library
            outputs, paths = stock_outputs(stock, rows, _lengths(rows, query), micro.device)

        def beside_own_tokens(offset: int) -> Tensor:
            places = [path[row.own + offset] for row, path in zip(rows, paths, strict=True)]
            return outputs.index_select(0, micro.tensor(np.concatenate(places), torch.int64))

        if isinstance(query, TokenQuery):
            return self._scores(beside_own_tokens(-1), micro, query)
        weight, bias = (p.float() for p in self.library.value_head.parameters())
        states = map(beside_own_tokens, (-1, 0))
        return Values(*(F.linear(own.float(), weight, bias)[:, 0] for own in states))

    def _pack(
        self, rows: Sequence[TokenRow], query: TokenQuery | ValueQuery
    ) -> tuple[Pack, list[Picture]]:
        share = self._spec.settings.share_prefixes
        return pack_rows(self.library.config, rows, _lengths(rows, query), share, self._part)

    def _scores(self, outputs: Tensor, micro: MicroBatch, query: TokenQuery) -> TokenScores:
        head, context = self.library.get_output_embeddings().weight, self._part.context
        bias = np.zeros(len(head), np.float32)
        bias[list(query.logit_bias)] = list(query.logit_bias.values())
        wanted = Wanted(
            micro.tensor(bias), micro.tensor([query.temperature]), query.entropy, query.top_k
        )
        targets = micro.tokens("token_ids", torch.int64)
        if not self.packs_rows:
            return TokenScores(**score_logits(outputs, targets, query.top_ids, wanted))
        top_ids = None if query.top_ids is None else context.part(query.top_ids)
        own = context.part(outputs), context.part(targets), top_ids
        # Compiled, and asked for nothing else, the scorer holds only the logits as they came.
        plain = not (query.entropy or query.top_k) and top_ids is None
        keep = plain and self._scorer is not score_hidden and not self._recomputes
        scores = score_in_chunks(*own, head, wanted, self._scorer, keep)
        made = {name: each for name, each in scores._asdict().items() if each is not None}
        return TokenScores(**{n: context.joined(each, len(targets)) for n, each in made.items()})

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
            and attends_plainly(text)
        )


def _lengths(rows: Sequence[TokenRow], query: TokenQuery | ValueQuery) -> list[int]:
    """Only a critic reads a row's last token."""
    return [len(row.ids) - isinstance(query, TokenQuery) for row in rows]


def _layers(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, GradientCheckpointingLayer)]
