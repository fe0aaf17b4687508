"""Text to token ids and back, and the ids that end a completion."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example, Messages


class Tokenizer:
    def __init__(self, folder: Path, chat_template: bool = True, system_prompt: str | None = None):
        self._config = _read_json(folder / "config.json")
        generation = folder / "generation_config.json"
        self._generation = _read_json(generation) if generation.is_file() else {}
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise UserError(
                f"model.path: cannot load a tokenizer from {folder}: {reason}"
            ) from None
        self._system_prompt = system_prompt
        self._wraps_text = chat_template and self._tokenizer.chat_template is not None

    @property
    def vocab_size(self) -> int:
        return int(self._config.get("text_config", self._config)["vocab_size"])

    def stop_ids(self) -> set[int]:
        """Every end token that the checkpoint names. Its sampling defaults are never read."""
        named = [config.get("eos_token_id") for config in (self._config, self._generation)]
        named.append(self._tokenizer.eos_token_id)
        lists = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        return {token for ids in lists for token in ids}

    def encode(self, example: Example) -> list[int]:
        prompt = example.prompt
        if isinstance(prompt, str) and not self._wraps_text:
            text = f"{self._system_prompt}\n\n{prompt}" if self._system_prompt else prompt
            return list(self._tokenizer.encode(text, verbose=False))
        messages: Messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        if self._system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(f"{example.origin}: the chat template failed: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, sequences: Sequence[list[int]]) -> list[str]:
        return list(self._tokenizer.batch_decode(sequences, skip_special_tokens=True))

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"model.path: {path} is not a JSON object: {error}") from None
