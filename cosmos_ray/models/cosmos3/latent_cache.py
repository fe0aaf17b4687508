"""`data.latent_cache`: a file of latents for each clip, named after all that they depend on."""

import json
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.card import Card, part_weights
from cosmos_ray.models.source import sampled_digest
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.storage import locate

VERSION = 2  # to be raised when the same file and settings would give other latents
_KEY = "data.latent_cache"


class LatentCache:
    def __init__(self, folder: str, card: Card, sound: bool) -> None:
        self._folder, self._card = folder, card
        self._parts = ["vae", *["sound_tokenizer"] * sound]

    def slot(self, identity: Any) -> str:
        """The file for the media that `identity`, which is fit for JSON, stands for."""
        name = xxhash.xxh3_128_hexdigest(json.dumps([VERSION, self._codecs, identity]).encode())
        return f"{self._folder}/{name[:2]}/{name}.safetensors"

    @cached_property
    def _codecs(self) -> str:
        files: list[Path] = []
        for part in self._parts:
            folder, names = part_weights(self._card, part)
            files += [folder / part / name for name in names]
        config = {name: value for name, value in self._card.vae.items() if name[0] != "_"}
        weights = sampled_digest([file for file in files if file.is_file()])
        return json.dumps(config, sort_keys=True) + weights


def load(slot: str) -> tuple[Recording, ...] | None:
    """None if the file is missing or damaged."""
    try:
        tensors = safetensors.numpy.load(locate(slot).read_bytes())
        if tensors.pop("seal").tobytes() != _seal(slot, tensors):
            return None
    except (FileNotFoundError, safetensors.SafetensorError, KeyError, ValueError):
        return None
    except OSError as error:
        raise UserError(f"{_KEY}: cannot read {slot}: {error.strerror or error}") from None
    tracks = json.loads(tensors["tracks"].tobytes())
    return tuple(Recording(kind, tensors[kind], fps, given) for kind, fps, given in tracks)


def store(slot: str, recordings: list[Recording]) -> None:
    """No reader sees half a file, and ranks may write the same one at once."""
    tracks = json.dumps([(each.kind, each.fps, each.given) for each in recordings]).encode()
    tensors: dict[str, np.ndarray] = {each.kind: each.latents for each in recordings}
    tensors["tracks"] = np.frombuffer(tracks, np.uint8)
    tensors["seal"] = np.frombuffer(_seal(slot, tensors), np.uint8)
    content, file = safetensors.numpy.save(tensors), locate(slot)
    try:
        if not isinstance(file, Path):
            return file.write_bytes(content)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(content)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"{_KEY}: cannot write {slot}: {error.strerror or error}. Choose another folder."
        ) from None


def _seal(slot: str, tensors: dict[str, np.ndarray]) -> bytes:
    digest = xxhash.xxh3_128(slot.rpartition("/")[2].encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.tobytes())
    return digest.digest()
