"""A checkpoint with a random transformer, from a folder that has all the rest."""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from cosmos_ray.config.sections import ModelSource
from cosmos_ray.hub import download
from cosmos_ray.models.cosmos3.library import whole_transformer
from cosmos_ray.models.fresh import fresh_weight
from cosmos_ray.models.source import DIFFUSERS_WEIGHTS, is_local, model_folder, sampled_digest
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.storage import Place, files_in, locate
from cosmos_ray.storage.copies import mirror


def digest(model: ModelSource, seed: int) -> str:
    top = _other_parts(model)
    return f"{seed_for(sampled_digest([top / name for name in _kept(top, model)]), seed):016x}"


def write_random(model: ModelSource, target: Path, seed: int, weights: bool) -> None:
    top = _other_parts(model)
    for name in _kept(top, model):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(top / name, target / name)
    if weights:
        library = whole_transformer(model_folder(model, weights=False))
        tensors = {name: fresh_weight(library, name, seed) for name in library.state_dict()}
        file = target / model.part / DIFFUSERS_WEIGHTS
        save_file(tensors, file, metadata={"format": "pt"})
        shutil.copymode(file.with_name("config.json"), file)  # or only its owner could read it


def _other_parts(model: ModelSource) -> Path:
    """A local folder, into which the transformer's weights are not fetched."""
    top = model_folder(model, weights=False).parent
    if "://" in model.path or is_local(model):
        return mirror(place := locate(model.path), _kept(place, model))
    skipped = [f"{start}*" for start in _replaced(model)]
    return download(model.path, "model.path", revision=top.name, ignore_patterns=skipped)


def _replaced(model: ModelSource) -> tuple[str, ...]:
    return f"{model.part}/{DIFFUSERS_WEIGHTS.partition('.')[0]}", "model.safetensors", "."


def _kept(top: Place, model: ModelSource) -> list[str]:
    return [name for name in files_in(top) if not name.startswith(_replaced(model))]
