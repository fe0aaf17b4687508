"""Where a model's files are: a folder, or the Hub."""

import json
from pathlib import Path

import xxhash

from cosmos_ray.config.sections import ModelSettings
from cosmos_ray.errors import UserError
from cosmos_ray.hub import HUB_NAME, download
from cosmos_ray.storage import local_path

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
_FINGERPRINT_SAMPLES, _FINGERPRINT_BYTES = 256, 2**16


def is_local(model: ModelSettings) -> bool:
    return local_path(model.path, "model.path").exists()


def model_folder(model: ModelSettings, weights: bool = True) -> Path:
    """The local folder with the model's files, downloaded first if it is a Hub name."""
    if is_local(model) and model.revision:
        raise UserError(f"model.revision has no effect on the local folder {model.path}.")
    folder = local_path(model.path, "model.path") if is_local(model) else _download(model, weights)
    if not (folder / "config.json").is_file():
        raise UserError(f"model.path: {folder} is not a model's folder: it has no config.json.")
    return folder


def pin(model: ModelSettings, folder: Path) -> ModelSettings:
    """Settings that give every node the very files that this one found in `folder`."""
    if is_local(model):
        return ModelSettings(path=str(folder))
    return ModelSettings(path=model.path, revision=folder.name)


def _download(model: ModelSettings, weights: bool) -> Path:
    if not HUB_NAME.fullmatch(model.path):
        raise UserError(f"model.path: there is no folder {model.path}.")
    patterns = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
    return download(
        model.path,
        "model.path",
        revision=model.revision,
        allow_patterns=patterns,
        ignore_patterns=["*/*"],
    )


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = ["model.safetensors"]
    if index.is_file():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for name in names:
        if not (folder / name).is_file():
            raise UserError(
                f"model.path: {folder} has no {name}. Weights are read from safetensors only."
            )
    return [folder / name for name in names]


def fingerprint(folder: Path) -> str:
    """Tells models apart wherever they lie, from evenly spaced samples of their weights."""
    digest = xxhash.xxh3_128()
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _FINGERPRINT_SAMPLES, _FINGERPRINT_BYTES)):
                file.seek(offset)
                digest.update(file.read(_FINGERPRINT_BYTES))
    return digest.hexdigest()
