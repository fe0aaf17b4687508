"""The Transformers checkpoint that a `model` reward names."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from transformers import AutoConfig, AutoTokenizer, TokenizersBackend
from transformers.utils import logging

from cosmos_ray.config.base import Section, Text
from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.models.source import TOKENIZER_FILES, is_local, model_files, model_folder
from cosmos_ray.rewards.scorer import parse_args

_PROCESSOR_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_LABELS_LISTED = 20


class ModelArgs(Section):
    path: Text
    revision: Text | None = None
    processor: Text | None = None
    label: Text | None = None
    max_length: PositiveInt | None = None
    frames: PositiveInt = 4
    batch_size: PositiveInt = 16


class Pretrained:
    """Only `load` reads weights."""

    def __init__(self, term: RewardTerm) -> None:
        self.where, self.args = f"rl.reward: {term.label}", parse_args(term, ModelArgs)
        self._files = self._folder(weights=False)
        self.config = self._read(AutoConfig, self._files)
        self.architecture = (self.config.architectures or ["model of no stated architecture"])[0]

    def is_a(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.config.architectures or ())

    def check(self, unused: set[str]) -> None:
        if given := unused & self.args.model_fields_set:
            raise UserError(
                f"{self.where}: args.{min(given)} has no effect on a {self.architecture}. "
                "Remove it."
            )
        if is_local(ModelSource(path=self.args.path)):
            self._check_has_weights(self._files)

    @cached_property
    def _processor_folder(self) -> Path:
        if not self.args.processor:
            return self._files
        source, names = ModelSource(path=self.args.processor), _PROCESSOR_FILES + TOKENIZER_FILES
        return model_files(source, names, f"{self.where}: args.processor")

    def image_processor(self, kind: Any) -> Any:
        folder, key = self._processor_folder, "processor" if self.args.processor else "path"
        if not any(folder.glob("*processor_config.json")):
            raise self.bad("has no image processor. Name one in args.processor.", key)
        return self._read(kind, folder, key)

    def tokenizer(self) -> Any:
        folder, key = self._processor_folder, "processor" if self.args.processor else "path"
        try:
            tokenizer = self._read(AutoTokenizer, folder, key)
        except ImportError:  # SigLIP's class needs SentencePiece, but its tokenizer.json does not
            if not (folder / "tokenizer.json").is_file():
                raise self.bad(
                    "has no tokenizer.json. Run `pip install sentencepiece`.", key
                ) from None
            tokenizer = self._read(TokenizersBackend, folder, key)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what the library makes of no files
            raise self.bad(
                "has no tokenizer. Save one into it, or name one in args.processor.", key
            )
        return tokenizer

    def load(self, kind: Any, settings: RewardSettings, gpu_dtype: torch.dtype) -> Any:
        # Ray may show every card to an actor that was given none.
        on_gpu = settings.gpu and torch.cuda.is_available()
        self._check_has_weights(folder := self._folder(weights=True))
        logging.disable_progress_bar()
        model, report = self._read(
            kind,
            folder,
            dtype=gpu_dtype if on_gpu else torch.float32,
            device_map="cuda" if on_gpu else "cpu",
            use_safetensors=True,
            output_loading_info=True,
        )
        if missing := report["missing_keys"]:
            raise self.bad(
                f"has no weights for {min(missing)}, so its scores would be random. "
                "Choose a trained reward model."
            )
        return model

    def output_index(self) -> int:
        label, names = self.args.label, self.config.id2label
        if label is None and len(names) == 1:
            return 0
        indices = {str(index): index for index in names} | {n: i for i, n in names.items()}
        if label not in indices:
            known = list(map(str, names.values()))
            listed = known[:_LABELS_LISTED] + ["and more in config.json"] * (
                len(known) > _LABELS_LISTED
            )
            raise UserError(
                f"{self.where}: set args.label to the output that is the reward, by name or "
                f"index: one of {', '.join(listed)}.{did_you_mean(label or '', known)}"
            )
        return indices[label]

    def activate(self, logits: torch.Tensor) -> torch.Tensor:
        if self.config.num_labels == 1 or self.config.problem_type == "regression":
            return logits
        independent = self.config.problem_type == "multi_label_classification"
        return logits.sigmoid() if independent else logits.softmax(-1)

    def bad(self, text: str, key: str = "path") -> UserError:
        return UserError(f"{self.where}: args.{key}: {getattr(self.args, key)} {text}")

    def _folder(self, weights: bool) -> Path:
        source = ModelSource(path=self.args.path, revision=self.args.revision)
        return model_folder(source, weights, key="rl.reward: model: path")

    def _read(self, kind: Any, folder: Path, key: str = "path", **options: Any) -> Any:
        try:
            return kind.from_pretrained(folder, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise self.bad(
                f"cannot be loaded ({reason}). Choose a whole model that needs no code of its own.",
                key,
            ) from None

    def _check_has_weights(self, folder: Path) -> None:
        if not any(folder.glob("model*.safetensors")):
            raise self.bad("has no model.safetensors. Convert its weights to that format.")
