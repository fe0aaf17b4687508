"""What a recipe asks of its engines, checked before any starts."""

from collections.abc import Mapping

from cosmos_ray.config.sections import Recipe
from cosmos_ray.engines.splitting import why_not_split
from cosmos_ray.errors import UserError
from cosmos_ray.models.source import model_folder, read_json
from cosmos_ray.protocols.roles import EngineSpec, RoleSpec, RolloutSpec, TrainerSpec


def check_engine_settings(recipe: Recipe, specs: Mapping[str, RoleSpec]) -> None:
    if recipe.staleness and not any(isinstance(spec, EngineSpec) for spec in specs.values()):
        raise UserError(f"rl.staleness has no effect: {recipe.algorithm} has no engine. Remove it.")
    for name, spec in specs.items():
        if isinstance(spec, RolloutSpec) and (ways := spec.settings.tensor_parallel_size) > 1:
            source = specs[spec.source]
            assert isinstance(source, TrainerSpec)
            config = read_json(model_folder(source.model, weights=False) / "config.json")
            if why := why_not_split(config, ways):
                raise UserError(f"{name}.tensor_parallel_size: {why}. Choose a divisor of it.")
