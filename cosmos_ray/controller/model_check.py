"""A recipe's models: found, pinned to their very files, and checked against its roles."""

from collections.abc import Mapping

from cosmos_ray.checkpoint.store import CheckpointStore, exported_step
from cosmos_ray.config.sections import ModelSource, Recipe
from cosmos_ray.errors import UserError
from cosmos_ray.models import build_model
from cosmos_ray.models.source import (
    adapter_folder,
    fingerprint,
    has_weights,
    is_local,
    model_folder,
    pin,
    read_json,
    remembered_media,
)
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.roles import RoleSpec, TrainerSpec
from cosmos_ray.storage import checksum, locate

RESOLVED = "config_resolved.yaml"


def pin_models(recipe: Recipe, progress: Progress) -> Recipe:
    """Fetches no weights."""
    pinned = {}
    for name, model in _models(recipe).items():
        progress.doing(f"fetching {model.path}")
        model = model.model_copy(update={"path": _exported(model.path, f"{name}.path")})
        pinned[name] = pin(model, model_folder(model, weights=False, key=f"{name}.path"))
    return _with_saved_adapter(recipe.model_copy(update=pinned))


def fingerprints(recipe: Recipe, fetch: bool, progress: Progress) -> dict[str, str]:
    """By key. Without `fetch`, only of the weights that are here already."""
    found = {}
    for name, model in _models(recipe).items():
        progress.doing(f"fetching the weights of {model.path}")
        folder = model_folder(model, fetch, f"{name}.path")
        if fetch or is_local(model) or has_weights(folder):
            found[f"{name}.path"] = fingerprint(folder)
    saved = recipe.rl.adapters.path
    weights = adapter_folder(saved) / "adapter_model.safetensors" if saved else None
    found["rl.adapters.path"] = checksum(weights) if weights else ""
    return found


def local_folders(recipe: Recipe) -> dict[str, str]:
    """By key, those that each node must have."""
    found = {f"{name}.path": m.path for name, m in _models(recipe).items() if is_local(m)}
    saved = recipe.rl.adapters.path
    return found | ({"rl.adapters.path": saved} if saved and "://" not in saved else {})


def check_roles(specs: Mapping[str, RoleSpec], progress: Progress | None) -> None:
    """Patterns and adapters, on models without weights. With `progress`, says what would train."""
    trainers = {name: spec for name, spec in specs.items() if isinstance(spec, TrainerSpec)}
    for name, spec in trainers.items():
        optimizer = spec.optimizer
        if optimizer is None:
            _require_same_tokens(name, spec, trainers["trainer"])
        elif progress or spec.model.family or spec.adapters.enabled or optimizer.has_patterns:
            from cosmos_ray.models.tuning import Tuning

            tuning = Tuning(build_model(model_folder(spec.model, weights=False), spec), spec)
            if progress:
                progress.say(f"{name}: {tuning.summary}")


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
    if spec.foreign or spec.model == policy.model:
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
    path, model = _exported(adapters.path, "rl.adapters.path"), recipe.model
    model = model.model_copy(update={"media": remembered_media(adapter_folder(path), model.media)})
    rl = recipe.rl.model_copy(update={"adapters": adapters.model_copy(update={"path": path})})
    return recipe.model_copy(update={"model": model, "rl": rl})


def _exported(path: str, key: str) -> str:
    """A run's folder stands for its export."""
    run = locate(path, key)
    if not (run / RESOLVED).is_file():
        return path
    step, latest = exported_step(run / "export"), CheckpointStore(run).latest()
    if step is None or (latest and latest.manifest.step > step):
        raise UserError(
            f"{key}: the run {path} has no export of its latest step. Finish it, or "
            f"run `cosmos-ray export {path} -o DIR` and name DIR."
        )
    return str(run / "export")
