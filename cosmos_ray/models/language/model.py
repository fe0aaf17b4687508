"""The token family: any Transformers causal language model, giving log-probs of its rows."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from cosmos_ray.errors import UserError
from cosmos_ray.models.compilation import compile_for_any_length
from cosmos_ray.models.language.attention import PACKED_ATTENTION, Segments
from cosmos_ray.models.language.logprobs import Scorer, score_hidden, score_in_chunks, score_logits
from cosmos_ray.models.language.packing import pack
from cosmos_ray.models.language.tokenizer import Tokenizer
from cosmos_ray.models.source import weight_files
from cosmos_ray.protocols.batch import Row
from cosmos_ray.protocols.model import MicroBatch, TokenQuery, TokenScores

# Tokens meet only in full attention, and the logits are a plain product with the head.
PACKABLE_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The other kinds depend on the longest row of a pass.
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")


def empty_model(folder: Path) -> Any:
    """The library's model with real buffers, and its parameters on the meta device."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("its weights are quantized")
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"model.path: cannot train {folder} as a language model: {reason}"
        ) from None
    model.tie_weights()  # moving to the meta device untied them
    return model.eval()  # dropout would set the trainer apart from the sampler


class LanguageModel(nn.Module):
    def __init__(self, folder: Path, share_prefixes: bool = True) -> None:
        super().__init__()
        self.library = empty_model(folder)
        self.packs_rows = _can_pack(self.library.config)
        if self.packs_rows:
            self.library.set_attn_implementation(PACKED_ATTENTION)
        self._folder, self._share_prefixes = folder, share_prefixes
        self._scorer: Scorer = score_hidden
        self._file_of = _index_weights(folder)
        self._shapes = {name: list(t.shape) for name, t in self.library.state_dict().items()}
        self._architecture = type(self.library).__name__  # sharding may rename the class

    def blocks(self) -> Sequence[nn.Module]:
        names = self.library._no_split_modules or ()
        return [module for module in self.library.modules() if type(module).__name__ in names]

    def compile_blocks(self) -> None:
        if self.packs_rows:
            for block in self.blocks():
                block.forward = compile_for_any_length(block.forward, _block_lengths)
            self._scorer = compile_for_any_length(
                score_hidden, lambda hidden, _, targets, *rest: [(hidden, 0), (targets, 0)]
            )

    def read_weight(self, name: str, rows: slice) -> Tensor:
        bare = name.removeprefix(f"{self.library.base_model_prefix}.")
        stored = next((key for key in (name, bare) if key in self._file_of), None)
        if stored is None:
            raise UserError(
                f"model.path: the weights in {self._folder} lack {name}. They are incomplete, or "
                "in a layout that Transformers converts as it loads (mixtures of experts, "
                "GPT-NeoX), which is not supported."
            )
        with safe_open(self._file_of[stored], "pt") as file:
            tensor = file.get_slice(stored)
            shape = self._shapes[name]
            if tensor.get_shape() != shape:
                raise UserError(
                    f"model.path: {name} has the shape {tensor.get_shape()} in {self._folder}, "
                    f"but its config.json implies {shape}."
                )
            return tensor[rows]

    def save_assets(self, folder: Path) -> None:
        Tokenizer(self._folder).save(folder)
        self.library.config.architectures = [self._architecture]
        self.library.config.save_pretrained(folder)
        if (generation := self._folder / "generation_config.json").is_file():
            shutil.copyfile(generation, folder / generation.name)

    def forward(self, micro: MicroBatch, query: TokenQuery) -> TokenScores:
        # A row's last token predicts nothing, so it is never an input.
        inputs = [np.concatenate([f["prompt_ids"], f["token_ids"][:-1]]) for f in micro.fields]
        targets = micro.tensor(np.concatenate([f["token_ids"] for f in micro.fields]), torch.int64)
        head = self.library.get_output_embeddings().weight
        bias = np.zeros(len(head), np.float32)
        bias[list(query.logit_bias)] = list(query.logit_bias.values())
        asked = (targets, micro.tensor(bias), micro.tensor([query.temperature]), query.entropy)

        if not self.packs_rows:
            (tokens,) = inputs
            logits = self.library(micro.tensor(tokens[None], torch.int64), use_cache=False).logits
            return TokenScores(*score_logits(logits[0, -len(targets) :], *asked))

        packed = pack(inputs, self._share_prefixes)
        hidden = self.library.base_model(
            micro.tensor(packed.tokens[None], torch.int64),
            position_ids=micro.tensor(packed.positions[None], torch.int64),
            use_cache=False,
            segments=Segments.of(packed, micro),
        ).last_hidden_state[0]
        read = [path[-row.cost :] for path, row in zip(packed.paths, micro.rows, strict=True)]
        hidden = hidden.index_select(0, micro.tensor(np.concatenate(read), torch.int64))
        return score_in_chunks(hidden, head, *asked, scorer=self._scorer)

    def idle_pass(self, tokens: int, device: torch.device) -> Tensor:
        count = 4 if self.packs_rows else 1
        length = max(tokens // 8, 2)
        rows = [Row(id=row, group=0, shared=length, cost=length + row) for row in range(count)]
        fields = [
            {"prompt_ids": np.zeros(length, np.int64), "token_ids": np.full(row.cost, row.id)}
            for row in rows
        ]
        return self(MicroBatch(rows, fields, device), TokenQuery()).logprobs.sum() * 0


def _can_pack(config: Any) -> bool:
    return (
        config.model_type in PACKABLE_TYPES
        and not getattr(config, "sliding_window", None)
        and config.rope_parameters["rope_type"] in _FIXED_ROPE
    )


def _index_weights(folder: Path) -> dict[str, Path]:
    file_of = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                file_of.update(dict.fromkeys(file.keys(), path))
        except SafetensorError as error:
            raise UserError(f"model.path: {path} is damaged or incomplete: {error}") from None
    return file_of


def _block_lengths(
    hidden: Tensor, *, position_embeddings: tuple[Tensor, ...], segments: Segments, **rest: Any
) -> Iterator[tuple[Tensor, int]]:
    yield from ((tensor, 1) for tensor in (hidden, rest["position_ids"], *position_embeddings))
    yield from ((tensor, 0) for tensor in segments)
