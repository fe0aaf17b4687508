"""From a checkpoint to safetensors in the starting model's layout, a bucket at a time."""

import json
import shutil
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from cosmos_ray.checkpoint.origin import START_PREFIX, Origin
from cosmos_ray.checkpoint.store import EXPORT_RECORD, Checkpoint
from cosmos_ray.checkpoint.trained import TrainedModel, TrainedPolicy
from cosmos_ray.checkpoint.weight_file import write_weights
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.card import MODULAR_INDEX, REGIME
from cosmos_ray.models.source import PIPELINE_INDEX, read_json, single_file
from cosmos_ray.protocols.roles import EMA, LIVE
from cosmos_ray.storage import Place, names_in, remove_tree, write_atomically
from cosmos_ray.storage.copies import copy_out, drafted

_INDEXES = (PIPELINE_INDEX, MODULAR_INDEX)
_EARLIER = (EXPORT_RECORD, REGIME, "config.json", "model*.safetensors*", "adapter_*", *_INDEXES)
_WHICH = {EMA: " (the EMA weights)", LIVE: " (the live weights, not an EMA)"}


def export(
    checkpoint: Checkpoint,
    target: Place,
    precision: str | None = None,
    form: str | None = None,
    base: str | None = None,
    weights: str | None = None,
) -> str:
    """Fill `target` once all is written. Of what it held, only an earlier export's files go.

    Returns words on which weights it took, where there was a choice.
    """
    source = checkpoint.folder / "trainer"
    origin = Origin.read(source)
    own = checkpoint.folder.parent.parent / origin.path.rpartition("/")[2]
    if own.name.startswith(START_PREFIX) and own.is_dir():  # it moves with its run
        origin = replace(origin, path=str(own))
    with drafted(target) as draft:
        copy_out(source / "assets", draft)
        kind = TrainedPolicy if origin.keys else TrainedModel
        model = kind(source, draft / origin.part, origin, base, weights)
        if (form or origin.export) == "adapter":
            _write_adapter(model, origin, draft, precision or "float32")
        else:
            _write_model(model, origin, draft, precision or checkpoint.manifest.precision)
        _remove_earlier(target, origin)
    # The record comes last, so an export without one is known to be incomplete.
    record = {"step": checkpoint.manifest.step, "weights": model.weights}
    write_atomically(target / EXPORT_RECORD, json.dumps(record))
    return _WHICH[model.weights] * bool(origin.part)


def _remove_earlier(target: Place, origin: Origin) -> None:
    """A pipeline's parts too, which loaders would take for this step's beside an adapter."""
    held = names_in(target)
    parts = {part for index in _INDEXES if index in held for part in read_json(target / index)}
    for old in [name for pattern in _EARLIER for name in held if fnmatchcase(name, pattern)]:
        (target / old).unlink()
    for part in {origin.part, *parts}.intersection(held):
        remove_tree(target / part)


def _write_model(model: TrainedModel, origin: Origin, top: Path, precision: str) -> None:
    folder = top / origin.part
    if not origin.keys:  # a policy's config is its family's to write
        _note_precision(folder / "config.json", precision, always=not origin.part)
    files, total = sorted(set(origin.file_of.values())), 0
    for file in files:
        keys = {key for key, place in origin.file_of.items() if place == file}
        total += write_weights(folder / file, keys, model.stored(keys, getattr(torch, precision)))
    if files != [name := single_file(folder)]:
        index = {"metadata": {"total_size": total}, "weight_map": origin.file_of}
        (folder / f"{name}.index.json").write_text(json.dumps(index, indent=2))
    if origin.is_pipeline:
        _copy_other_parts(model.base_folder(), top)


def _note_precision(file: Path, precision: str, always: bool) -> None:
    config = read_json(file)
    for part in [config, *(v for v in config.values() if isinstance(v, dict))]:
        part |= {key: precision for key in ("dtype", "torch_dtype") if key in part}
    if always:  # Diffusers warns of this key
        config["dtype"] = precision
    file.write_text(json.dumps(config, indent=2))


def _write_adapter(model: TrainedModel, origin: Origin, folder: Path, precision: str) -> None:
    if model.adapter is None:
        raise UserError("--adapter: the run trained none.")
    from cosmos_ray.models.adapter import WEIGHTS, saved_name

    if others := model.saved_parameters - model.adapter.shapes.keys():
        raise UserError(f"--adapter: the run also trained {min(others)}. Export it merged.")
    for name in ("config.json", "generation_config.json"):  # loaders would look for a whole model
        (folder / origin.part / name).unlink(missing_ok=True)
    config = model.adapter.config
    config.base_model_name_or_path, config.revision = origin.path, origin.revision
    config.task_type, config.inference_mode = None if origin.part else "CAUSAL_LM", True
    config.save_pretrained(str(folder))
    keys = {name: saved_name(name) for name in model.adapter.shapes}
    tensors = ((keys[name], t) for name, t in model.saved(keys, getattr(torch, precision)))
    write_weights(folder / WEIGHTS, keys.values(), tensors)


def _copy_other_parts(base: Path, folder: Path) -> None:
    for file in base.rglob("*"):
        name = file.relative_to(base)
        hidden = any(part.startswith(".") for part in name.parts)
        ours = file.resolve().is_relative_to(folder.parent.resolve()) or name.name == EXPORT_RECORD
        if file.is_file() and not (hidden or ours or (folder / name).exists()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
