"""Where a model's files are: a folder, S3, or the Hub."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import xxhash
from safetensors import SafetensorError, safe_open

from cosmos_ray.config.sections import MediaSettings, ModelSource
from cosmos_ray.config.validate import validate
from cosmos_ray.errors import UserError
from cosmos_ray.hub import HUB_NAME, download, download_file
from cosmos_ray.models import adapter_files
from cosmos_ray.storage import Place, files_in, locate
from cosmos_ray.storage.copies import mirror

M = TypeVar("M", bound=ModelSource)

WEIGHT_INDEX = "model.safetensors.index.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
MEDIA_RECORD = "cosmos_ray_media.json"
PIPELINE_INDEX = "model_index.json"  # marks a checkpoint of which the model is only one part
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    "tokenizer_config.json",
)
_SMALL_FILES = (
    *TOKENIZER_FILES,
    *(f"{name}_config.json" for name in ("generation", "processor", "preprocessor")),
    *("video_preprocessor_config.json", WEIGHT_INDEX, MEDIA_RECORD, PIPELINE_INDEX),
)
_POLICY_FILES = ("*.json", "*.model", "*.txt", "*.jinja", "policy_*.safetensors")  # at any depth
_ADAPTER_FILES = (adapter_files.CONFIG, adapter_files.WEIGHTS, MEDIA_RECORD)
_FINGERPRINT_SAMPLES, _FINGERPRINT_BYTES = 256, 2**16


def is_local(model: ModelSource) -> bool:
    return "://" not in model.path and locate(model.path).exists()


def _on_hub(model: ModelSource) -> bool:
    return "://" not in model.path and not is_local(model)


def model_folder(model: ModelSource, weights: bool = True, key: str = "model.path") -> Path:
    """The local folder with the model's files, downloaded first from the Hub or from S3."""
    if model.part:
        return _part_folder(model, weights, key)
    if model.is_policy:
        return _policy_folder(model, weights and not getattr(model, "from_scratch", False), key)
    if _on_hub(model):
        return _download(model, weights, key)
    place, folder = locate(model.path, key), model_files(model, ["config.json", *_SMALL_FILES], key)
    if not (folder / "config.json").is_file():
        adapter = (place / adapter_files.CONFIG).is_file()
        adapter_key = "--adapter-path" if key.startswith("--") else "rl.adapters.path"
        raise UserError(
            f"{key}: {place} is not a model's folder: it has no config.json."
            + f" It is an adapter: name it as {adapter_key}, and its base model here." * adapter
        )
    if weights and folder != place:
        mirror(place, names := _weight_names(folder))
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise UserError(f"{key}: there is no {place / missing[0]}.")
    return folder


def model_files(model: ModelSource, names: Sequence[str], key: str) -> Path:
    """A local folder with those of these files that the model has, all of one revision."""
    if model.is_policy:
        return _policy_folder(model, False, key)
    if not _on_hub(model):
        if model.revision:
            raise UserError(f"{key}: a revision has no effect on the folder {model.path}.")
        return mirror(locate(model.path, key), names)
    if not HUB_NAME.fullmatch(model.path):
        raise UserError(f"{key}: there is no folder {model.path}.")
    fetch = partial(download_file, model.path, key)
    tops = ("config.json", PIPELINE_INDEX)  # a pipeline that Diffusers saved has only the second
    if not (top := next(filter(None, (fetch(name, model.revision) for name in tops)), None)):
        raise UserError(f"{key}: {model.path} is not a model: it has no config.json.")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(fetch, revision=top.parent.name), names))
    return top.parent


def whole_folder(model: ModelSource) -> Path:
    """With the parts of a pipeline that training did not need."""
    folder = model_folder(model)
    if model.part:
        folder = folder.parent
    elif not (folder / PIPELINE_INDEX).is_file():
        return folder
    if _on_hub(model):
        return download(model.path, "model.path", revision=folder.name)
    return mirror(locate(model.path))


def adapter_folder(path: str, key: str = "rl.adapters.path") -> Path:
    return mirror(locate(path, key), _ADAPTER_FILES)


def pin(model: M, folder: Path) -> M:
    """Settings that give every node the very files that this one found in `folder`."""
    folder = folder.parent if model.part and folder.name == model.part else folder
    if _on_hub(model) and (inside := model.path.strip("/").count("/") - 1) > 0:
        folder = folder.parents[inside - 1]
    update = {"revision": folder.name} if _on_hub(model) else {"path": str(locate(model.path))}
    return model.model_copy(update=update)


def _policy_folder(model: ModelSource, weights: bool, key: str) -> Path:
    """On the Hub it may be a folder in a repository, as in ORG/NAME/FOLDER."""
    wanted = [*_POLICY_FILES, *["model*.safetensors"] * weights]
    if _on_hub(model):
        parts = model.path.strip("/").split("/")
        name, inside = "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])
        if len(parts) < 2 or not all(map(HUB_NAME.fullmatch, parts)):
            raise UserError(f"{key}: there is no folder {model.path}.")
        patterns = [inside + pattern for pattern in wanted]
        folder = download(name, key, revision=model.revision, allow_patterns=patterns) / inside
    elif model.revision:
        raise UserError(f"{key}: a revision has no effect on the folder {model.path}.")
    else:
        place = locate(model.path, key)
        names = () if isinstance(place, Path) else files_in(place)
        folder = mirror(place, [n for n in names if any(fnmatch(n, each) for each in wanted)])
    if not folder.is_dir():
        raise UserError(f"{key}: there is no folder {model.path}.")
    return folder


def _part_folder(model: ModelSource, weights: bool, key: str) -> Path:
    def fetched(*names: str) -> Path:
        return model_files(model, [f"{model.part}/{name}" for name in names], key) / model.part

    folder = fetched("config.json", f"{DIFFUSERS_WEIGHTS}.index.json")
    if not (folder / "config.json").is_file():
        raise UserError(
            f"{key}: {model.path} is no generator's checkpoint: it has no {model.part}/config.json."
        )
    return fetched(*_weight_names(folder)) if weights else folder


def _download(model: ModelSource, weights: bool, key: str) -> Path:
    folder = model_files(model, _SMALL_FILES, key)
    if not (folder / "config.json").is_file():
        raise UserError(f"{key}: {model.path} is no language model: it has no config.json.")
    if weights:
        model_files(pin(model, folder), _weight_names(folder), key)
    return folder


def read_json(path: Place) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def remembered_media(folder: Path, asked: MediaSettings) -> MediaSettings:
    """What is asked for, and otherwise what the export in `folder` was trained with."""
    record = read_json(folder / MEDIA_RECORD) if (folder / MEDIA_RECORD).is_file() else {}
    return validate(MediaSettings, record | asked.model_dump(exclude_none=True))


def is_diffusers(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and "_class_name" in read_json(config)


def single_file(folder: Path) -> str:
    """What the model's library calls weights that are not in shards."""
    return DIFFUSERS_WEIGHTS if is_diffusers(folder) else "model.safetensors"


def _weight_names(folder: Path) -> list[str]:
    index = folder / f"{(name := single_file(folder))}.index.json"
    return shard_names(index) if index.is_file() else [name]


def shard_names(index: Path) -> list[str]:
    names = sorted(set(read_json(index).get("weight_map", {}).values()))
    for name in map(PurePosixPath, names):
        if name.is_absolute() or ".." in name.parts:
            raise UserError(f"{index} names {name}, outside its folder.")
    return names


def has_weights(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _weight_names(folder))


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in _weight_names(folder)]
    for file in files:
        if not file.is_file():
            raise UserError(f"There is no {file}. Weights are read from safetensors only.")
    return files


def index_weights(folder: Path) -> dict[str, str]:
    """Each stored tensor's file, relative to `folder`."""
    file_of = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                file_of.update(dict.fromkeys(file.keys(), path.relative_to(folder).as_posix()))
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or incomplete: {error}") from None
    return file_of


def fingerprint(folder: Path) -> str:
    """Tells models apart wherever they lie."""
    return sampled_digest(weight_files(folder))


def sampled_digest(files: Sequence[Path]) -> str:
    """From evenly spaced samples of large files."""
    digest = xxhash.xxh3_128()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _FINGERPRINT_SAMPLES, _FINGERPRINT_BYTES)):
                file.seek(offset)
                digest.update(file.read(_FINGERPRINT_BYTES))
    return digest.hexdigest()
