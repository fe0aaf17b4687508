"""A recipe's models: found, pinned to their very files, and checked against its roles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cosmos_ray.checkpoint.store import CheckpointStore, exported_step
from cosmos_ray.config.policy import EpisodeRecipe
from cosmos_ray.config.sections import ModelSource, Recipe
from cosmos_ray.errors import UserError
from cosmos_ray.models import build_model
from cosmos_ray.models.cosmos3.card import fetch_part, read_card
from cosmos_ray.models.source import (
    adapter_folder,
    fingerprint,
    has_weights,
    is_local,
    model_folder,
    pin,
    read_json,
    remembered_media,
    sampled_digest,
)
from cosmos_ray.progress import Progress, first_and_more
from cosmos_ray.protocols.roles import RoleSpec, TrainerSpec
from cosmos_ray.storage import checksum, locate
from cosmos_ray.storage.runs import last_stage

RESOLVED = "config_resolved.yaml"
SKETCH = ".sketch"  # marks a dry run's starting model, whose weights were not made


def pin_models(recipe: Recipe, progress: Progress) -> Recipe:
    """Fetches no weights."""
    pinned = {}
    for name, model in _models(recipe).items():
        progress.doing(f"opening {model.path}")
        model = model.model_copy(update={"path": exported(model.path, f"{name}.path")})
        pinned[name] = pin(model, model_folder(model, weights=False, key=f"{name}.path"))
    return _with_saved_adapter(recipe.model_copy(update=pinned))


def fingerprints(recipe: Recipe, fetch: bool, progress: Progress) -> dict[str, str]:
    """By key. Without `fetch`, only of the weights that are here already."""
    found = {}
    for name, model in _models(recipe).items():
        progress.doing(
            f"{'reading' if is_local(model) else 'fetching'} the weights of {model.path}"
        )
        folder = model_folder(model, fetch, f"{name}.path")
        if getattr(model, "from_scratch", False):
            found[f"{name}.path"] = sampled_digest(sorted(folder.glob("*.json")))
        elif _is_due(model, fetch) or has_weights(folder):
            found[f"{name}.path"] = fingerprint(folder)
    saved = recipe.rl.adapters.path
    weights = adapter_folder(saved) / "adapter_model.safetensors" if saved else None
    found["rl.adapters.path"] = checksum(weights) if weights else ""
    return found


def check_codecs(recipe: Recipe, model: ModelSource, fetch: bool, key: str = "model.path") -> None:
    """A generator's, which no worker opens before the first step."""
    if model.part and _is_due(model, fetch) and (card := read_card(model, key)).transformer:
        if not card.has_pixel_codec:
            fetch_part(card, "vae")
        if _data_has(recipe, "sound") and card.transformer["sound_gen"]:
            fetch_part(card, "sound_tokenizer")


def _is_due(model: ModelSource, fetch: bool) -> bool:
    """Whether missing weights are a mistake."""
    return fetch or (is_local(model) and not (locate(model.path) / SKETCH).is_file())


def _data_has(recipe: Recipe, key: str) -> bool:
    if isinstance(recipe, EpisodeRecipe):
        return key == "robot"
    return recipe.data.has(key)


def check_reach(recipe: Recipe, trained: Sequence[str], progress: Progress) -> None:
    """A generator's layers for sound and actions learn only from rows that have them."""
    needs = {"audio_": "sound", "action_": "robot"} if recipe.model.part else {}
    absent = {start: key for start, key in needs.items() if not _data_has(recipe, key)}
    if idle := [name for name in trained if name.startswith(tuple(absent))]:
        keys = (f"data.{k}" for start, k in absent.items() if any(start in name for name in idle))
        text = f"without {' and '.join(keys)}, no row reaches {first_and_more(idle)}"
        if len(idle) == len(trained):
            raise UserError(f"rl.optimizer: nothing would train: {text}. Change train_keys.")
        if recipe.rl.optimizer.train_keys:
            progress.say(f"warning: rl.optimizer.train_keys: {text}.")


def local_folders(recipe: Recipe) -> dict[str, str]:
    """By key, those that each node must have."""
    found = {f"{name}.path": m.path for name, m in _models(recipe).items() if is_local(m)}
    saved = recipe.rl.adapters.path
    return found | ({"rl.adapters.path": saved} if saved and "://" not in saved else {})


def check_roles(specs: Mapping[str, RoleSpec], progress: Progress | None) -> list[str]:
    """Patterns and adapters, on models without weights. With `progress`, says what would train.

    Returns the policy's trained parameters, if its model had to be built.
    """
    trained: list[str] = []
    trainers = {name: spec for name, spec in specs.items() if isinstance(spec, TrainerSpec)}
    for name, spec in trainers.items():
        optimizer = spec.optimizer
        if spec.settings.parallel.splits_passes:
            _require_divisible(name, spec)
        if optimizer is None:
            _require_same_tokens(name, spec, trainers["trainer"])
        elif (
            progress
            or spec.model.family
            or spec.model.part
            or spec.robot
            or spec.adapters.enabled
            or optimizer.has_patterns
        ):
            from cosmos_ray.models.tuning import Tuning

            model = build_model(folder := model_folder(spec.model, weights=False), spec)
            tuning = Tuning(model, spec)
            if spec.robot:
                _check_policy(model, spec, folder)
            if progress:
                progress.say(f"{name}: {tuning.summary}")
            if name == "trainer":
                trained = list(tuning.rates)
    return trained


def _require_divisible(role: str, spec: TrainerSpec) -> None:
    from cosmos_ray.models.tuning import Tuning
    from cosmos_ray.parallel.divisible import objection_to

    Tuning(model := build_model(model_folder(spec.model, weights=False), spec), spec)
    if why := objection_to(model, spec.settings.parallel):
        raise UserError(f"trainer.parallel does not suit the {role}, {spec.model.path}: {why}.")


def _check_policy(model: Any, spec: TrainerSpec, folder: Path) -> None:
    if getattr(spec.model, "from_scratch", False):
        if frozen := [name for name, p in model.library.named_parameters() if not p.requires_grad]:
            raise UserError(f"model.from_scratch: {first_and_more(frozen)} would stay random.")
    elif has_weights(folder):
        model.layout()


def blind_roles(specs: Mapping[str, RoleSpec]) -> list[str]:
    """Those that could not read the policy's pictures. A foreign one cuts its own."""
    trainers = {name: spec for name, spec in specs.items() if isinstance(spec, TrainerSpec)}
    policy = trainers["trainer"].model
    return [
        name
        for name, spec in trainers.items()
        if spec.model != policy
        and (
            not (cut := _picture_cut(spec.model))
            or (cut != _picture_cut(policy) and not spec.foreign)
        )
    ]


def _picture_cut(model: ModelSource) -> list[object] | None:
    config = read_json(model_folder(model, weights=False) / "config.json")
    sizes = ("patch_size", "temporal_patch_size", "spatial_merge_size", "image_size")
    vision = config.get("vision_config")
    return vision and [
        *map(vision.get, sizes),
        *map(config.get, ("scale_factor", "image_token_id")),
    ]


def _require_same_tokens(name: str, spec: TrainerSpec, policy: TrainerSpec) -> None:
    if spec.foreign or spec.model.part or spec.model == policy.model:
        return
    from cosmos_ray.models.language.tokenizer import Tokenizer

    theirs, ours = (Tokenizer(model_folder(each.model, weights=False)) for each in (spec, policy))
    words = ours.library.get_vocab().items()
    if not words <= theirs.library.get_vocab().items() or theirs.vocab_size < ours.vocab_size:
        raise UserError(
            f"{name}.path: {spec.model.path} does not have all the tokens of {policy.model.path}. "
            f"Set {name}.signal_mode=dpca and rl.distillation_mode=advantage to align them by text."
        )


def _models(recipe: Recipe) -> dict[str, ModelSource]:
    return {name: section for name, section in recipe if isinstance(section, ModelSource)}


def _with_saved_adapter(recipe: Recipe) -> Recipe:
    """Its export remembers the media settings too."""
    if not (adapters := recipe.rl.adapters).path:
        return recipe
    path, model = exported(adapters.path, "rl.adapters.path"), recipe.model
    model = model.model_copy(update={"media": remembered_media(adapter_folder(path), model.media)})
    rl = recipe.rl.model_copy(update={"adapters": adapters.model_copy(update={"path": path})})
    return recipe.model_copy(update={"model": model, "rl": rl})


def exported(path: str, key: str) -> str:
    """A run's folder stands for its export."""
    run = last_stage(named := locate(path, key))
    if not (named / RESOLVED).is_file():
        return path
    step, latest = exported_step(run / "export"), CheckpointStore(run).latest()
    if step is None or (latest and latest.manifest.step > step):
        raise UserError(
            f"{key}: the run {path} has no export of its latest step. Finish it, or "
            f"run `cosmos-ray export {path} -o DIR` and name DIR."
        )
    return str(run / "export")
