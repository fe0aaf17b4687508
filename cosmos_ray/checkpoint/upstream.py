"""A checkpoint of Cosmos-Framework as a starting model. Importing this needs no torch."""

import json
import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import xxhash

from cosmos_ray.checkpoint.store import EXPORT_RECORD
from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.config.upstream_layout import dcp_folder
from cosmos_ray.errors import UserError
from cosmos_ray.hub import download
from cosmos_ray.models.cosmos3.card import KEY, SMALL_FILES, guess_card, read_card, source_of
from cosmos_ray.models.source import (
    TOKENIZER_FILES,
    WEIGHT_INDEX,
    is_local,
    model_files,
    read_json,
    sampled_digest,
)
from cosmos_ray.progress import Progress, first_and_more
from cosmos_ray.storage import Place, files_in, locate, names_in

_TRAINING_STATE = {"optim": "optimizer", "scheduler": "scheduler", "trainer": "step and seeds"}
_TRAINING_STATE |= {"dataloader": "place in the data"}
_REPLACED = "transformer/*.safetensors*"


def is_upstream(path: str) -> bool:
    return _weights_folder(path) is not None


def digest(model: GeneratorSettings) -> str:
    """Tells apart what `convert` would write, wherever the files lie."""
    folder = _require_folder(model)
    names = names_in(folder)
    # DCP's metadata has the id of its save, so one of its many files is enough.
    data = [name for name in names if name.endswith(".distcp")][:1]
    data += [n for n in names if n == ".metadata" or n.endswith((".safetensors", ".json"))]
    files: list[Any] = [folder / name for name in data]
    choices = [model.use_ema_weights, model.reinit, model.revision]
    if model.base and (_on_hub(base := _base(model.base, model.revision))):
        choices.append(base.path)
    elif model.base:
        files += [locate(base.path) / name for name in _kept(locate(base.path))]
    return xxhash.xxh3_128_hexdigest(f"{sampled_digest(files)} {choices}".encode())


def convert(model: GeneratorSettings, target: Path, progress: Progress, weights: bool) -> None:
    """Into Diffusers' layout. Without `weights`, the tensors are checked but not read."""
    from cosmos_ray.checkpoint.upstream_weights import Conversion, Network

    folder = _require_folder(model)
    network = Network(folder, model.use_ema_weights)
    base = _base(model.base or _published(network.size, folder), model.revision)
    card = read_card(base, "model.base")
    if not card.transformer:
        raise UserError(f"model.base: {base.path} has no generator. Name a whole checkpoint.")
    _copy_parts(card.source, target, weights)
    conversion = Conversion(network, read_json(target / "transformer/config.json"), model.reinit)
    (target / "transformer/config.json").write_text(json.dumps(conversion.config, indent=2))
    beside = names_in(folder.parent) if folder.name == "model" else []
    left = [label for name, label in _TRAINING_STATE.items() if name in beside] + network.unused
    if strays := conversion.strays:
        left.append(f"tensors with no place in the transformer ({first_and_more(strays)})")
    lines = [f"Cosmos-Framework's checkpoint {folder}: {network.choice}"]
    lines += [f"configs, VAE and tokenizers: {base.path}", *conversion.remarks]
    progress.say("\n  ".join([*lines, f"left behind: {', '.join(left) or 'nothing'}"]))
    if weights:
        _point_reasoner_at(conversion.write(target / "transformer", progress), target)


def _weights_folder(path: str) -> Place | None:
    if folder := dcp_folder(path, "model.path"):
        return folder
    place = locate(path)
    if (place / "config.json").is_file() and not (place / "transformer/config.json").is_file():
        settings = read_json(place / "config.json").get("model")
        return place if isinstance(settings, dict) and "config" in settings else None
    return None


def _require_folder(model: GeneratorSettings) -> Place:
    if (folder := _weights_folder(model.path)) is None:
        raise UserError(f"model.path: {model.path} is no checkpoint of Cosmos-Framework.")
    return folder


def _published(size: tuple[int, int], folder: Place) -> str:
    for name in ("Cosmos3-Edge", "Cosmos3-Nano", "Cosmos3-Super"):
        shape = guess_card(ModelSource(path=name)).transformer
        if size == (shape["num_hidden_layers"], shape["hidden_size"]):
            return name
    raise UserError(
        f"model.base: {folder} has {size[0]} layers of width {size[1]}, like no published model. "
        "Set model.base to the checkpoint, in Diffusers' layout, that it was trained from."
    )


def _base(name: str, revision: str | None) -> ModelSource:
    try:
        return source_of(name, revision)
    except UserError as error:
        raise UserError(str(error).replace(KEY, "model.base")) from None


def _on_hub(base: ModelSource) -> bool:
    return "://" not in base.path and not is_local(base)


def _kept(base: Place) -> list[str]:
    dropped = (_REPLACED, EXPORT_RECORD, ".*", "*/.*")
    return [name for name in files_in(base) if not any(fnmatchcase(name, d) for d in dropped)]


def _copy_parts(base: ModelSource, target: Path, weights: bool) -> None:
    if weights and _on_hub(base):
        folder = download(
            base.path, "model.base", revision=base.revision, ignore_patterns=[_REPLACED]
        )
        names = _kept(folder)
    else:
        small = [*SMALL_FILES, *(f"text_tokenizer/{name}" for name in TOKENIZER_FILES)]
        names = _kept(locate(base.path)) if weights else small
        folder = model_files(base, names, "model.base")
    for name in names:
        if (folder / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, target / name)


def _point_reasoner_at(file_of: dict[str, str], target: Path) -> None:
    """The reasoner's index lists the transformer's files too."""
    if (path := target / WEIGHT_INDEX).is_file():
        listed = read_json(path).get("weight_map", {})
        files = {name: f for name, f in listed.items() if not f.startswith("transformer/")}
        files |= {name: f"transformer/{file_of[name]}" for name in listed if name in file_of}
        path.write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
