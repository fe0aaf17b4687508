"""What a recipe asks of its engines, checked before any starts."""

from collections.abc import Mapping
from pathlib import Path

from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import Recipe
from cosmos_ray.engines.splitting import why_not_split
from cosmos_ray.errors import UserError
from cosmos_ray.models.source import model_folder, read_json
from cosmos_ray.protocols.roles import EngineSpec, RoleSpec, RolloutSpec, TrainerSpec


def check_engine_settings(recipe: Recipe, specs: Mapping[str, RoleSpec]) -> None:
    if recipe.staleness and not any(isinstance(spec, EngineSpec) for spec in specs.values()):
        raise UserError(f"rl.staleness has no effect: {recipe.algorithm} has no engine. Remove it.")
    for name, spec in specs.items():
        if not isinstance(spec, RolloutSpec):
            continue
        if spec.settings.engine == "native":
            engine_of(spec, specs, "cuda")
        if (ways := spec.settings.tensor_parallel_size) > 1 and (
            why := why_not_split(read_json(_folder_of(spec, specs) / "config.json"), ways)
        ):
            raise UserError(f"{name}.tensor_parallel_size: {why}. Choose a divisor of it.")


def engine_of(spec: RolloutSpec, specs: Mapping[str, RoleSpec], device: Device) -> str:
    from cosmos_ray.engines.choice import engine_for  # it imports Transformers

    return engine_for(spec.settings, device, _folder_of(spec, specs))


def _folder_of(spec: RolloutSpec, specs: Mapping[str, RoleSpec]) -> Path:
    source = specs[spec.source]
    assert isinstance(source, TrainerSpec)
    return model_folder(source.model, weights=False)
