"""From a task and a state to PaliGemma's tokens."""

from pathlib import Path
from typing import Any

import numpy as np
from transformers import AddedToken, GemmaTokenizer
from transformers.convert_slow_tokenizer import import_protobuf
from transformers.tokenization_utils_base import generate_merges

from cosmos_ray.errors import UserError
from cosmos_ray.hub import HUB_NAME, download_file
from cosmos_ray.models.policies.pi05.arguments import Arguments
from cosmos_ray.storage import locate
from cosmos_ray.storage.copies import mirror

_KEY = "family_args.tokenizer"
_FILES = ("tokenizer.json", "tokenizer.model", "paligemma_tokenizer.model")
_CONFIG = "tokenizer_config.json"
_BOS = 2
_USER_DEFINED = 4  # sentencepiece's type of the pieces that it never splits
_BINS = np.linspace(-1, 1, 257)[:-1]


class Prompts:
    def __init__(self, folder: Path, arguments: Arguments, vocabulary: int) -> None:
        self._arguments, self._vocabulary = arguments, vocabulary
        self._file = _file_in(folder, folder / "tokenizer") or _fetched(arguments.tokenizer, folder)
        self.tokenizer = _loaded(self._file)
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # "<image>" in a task has no embedding

    def tokens(self, task: str, state: np.ndarray) -> list[int]:
        """`state` is [T, D], normalised. Below -1 its bin is -1, as it was in training."""
        task = task.strip().replace("_", " ").replace("\n", " ")
        if not self._arguments.discrete_state_input:
            parts = [task, "\n"]
        elif len(state):
            bins = " ".join(map(str, np.digitize(state[-1], _BINS) - 1))
            parts = [f"Task: {task}, State: {bins};\nAction: "]
        else:
            parts = [f"Task: {task};\nAction: "]
        encoded = [self._backend.encode(part, add_special_tokens=False).ids for part in parts]
        ids = [_BOS, *(token for part in encoded for token in part)]
        if max(ids) >= self._vocabulary:
            raise UserError(f"{self._file} gives the token {max(ids)}, which the model lacks.")
        return ids[: self._arguments.max_token_len]


def _file_in(*folders: Path) -> Path | None:
    files = (folder / name for folder in folders for name in _FILES)
    return next(filter(Path.is_file, files), None)


def _fetched(name: str, checkpoint: Path) -> Path:
    remedy = (
        f"{checkpoint} has no tokenizer of its own. Set {_KEY} to PaliGemma's: a name on the Hub, "
        "a folder, or openpi's paligemma_tokenizer.model."
    )
    place, (repository, _, revision) = locate(name, _KEY), name.partition("@")
    if place.is_file():
        return mirror(place.parent, [place.name, _CONFIG]) / place.name
    if place.is_dir():
        file = _file_in(mirror(place, [*_FILES, _CONFIG]))
    elif HUB_NAME.fullmatch(repository):
        try:
            if file := download_file(repository, _KEY, _FILES[0], revision or None):
                download_file(repository, _KEY, _CONFIG, file.parent.name)
        except UserError as error:
            raise UserError(f"{error} {remedy}") from None
    else:
        file = None
    if not file:
        raise UserError(f"{_KEY}: there is no tokenizer in {name}. {remedy}")
    return file


def _loaded(file: Path) -> Any:
    try:
        if file.name == _FILES[0]:
            tokenizer = GemmaTokenizer.from_pretrained(file.parent)
        else:
            tokenizer = _converted(file)
    except Exception as error:  # noqa: BLE001  # the parsers' errors have no narrower base
        raise UserError(f"Cannot load the tokenizer {file}: {error}") from None
    if tokenizer.convert_tokens_to_ids("<bos>") != _BOS:
        raise UserError(f"{file} is not PaliGemma's tokenizer, in which <bos> is token {_BOS}.")
    return tokenizer


def _converted(file: Path) -> Any:
    """Transformers' own conversion would need sentencepiece to be installed."""
    pieces = import_protobuf().ModelProto.FromString(file.read_bytes()).pieces
    vocabulary = {each.piece: index for index, each in enumerate(pieces)}
    merges = generate_merges(vocabulary, {each.piece: each.score for each in pieces})
    tokenizer = GemmaTokenizer(vocabulary, merges, mask_token=None, add_bos_token=True)
    whole = [each.piece for each in pieces if each.type == _USER_DEFINED]
    tokenizer.add_tokens([AddedToken(piece, normalized=True) for piece in whole])
    return tokenizer
