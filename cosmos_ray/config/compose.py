"""From a recipe and its `key=value` overrides to one plain dictionary, by Hydra."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cosmos_ray.config.catalog import GROUPS, RECIPES, group_options, shipped_recipes
from cosmos_ray.config.recipe_files import SUFFIXES, read_toml, read_yaml, search_path
from cosmos_ray.config.stages import RecipeType, give_way, rank_of, split
from cosmos_ray.config.upstream import Translation
from cosmos_ray.config.upstream_file import Values, refuse_secrets, upstream_key
from cosmos_ray.config.yaml_text import documents_in
from cosmos_ray.errors import UserError, did_you_mean

OmegaConf.register_new_resolver("recipes", lambda: str(RECIPES), replace=True)
OmegaConf.register_new_resolver("quotient", lambda a, b: max(int(a) // int(b), 1), replace=True)


def compose(
    recipe: str, overrides: Sequence[str] = (), recipe_type: RecipeType | None = None
) -> dict[str, Any]:
    """Only a caller that gives `recipe_type` can take a recipe with stages."""
    path, default_name = _locate(recipe)
    pairs = [_split(override) for override in overrides]
    is_toml = path.suffix.lower() == ".toml"
    groups = {} if is_toml else _groups_beside(path)
    chosen = {key: text for key, text in pairs if key in groups and not text.startswith("{")}
    for group, option in chosen.items():
        if option not in groups[group]:
            options = ", ".join(groups[group])
            raise UserError(f"{group}={option}: the group {group} offers {options}.")
    try:
        if is_toml:
            config = _translated(path, pairs)
            pairs = [(key, text) for key, text in pairs if not upstream_key(key)]
        else:
            own = read_yaml(path)
            config = _merge_defaults(own, path.parent, chosen)
            if "about" not in own:
                config.pop("about", None)  # it describes the recipe that this one extends
        config = OmegaConf.merge({"job": {"name": default_name}}, config)  # type: ignore[assignment]
        for key, text in sorted(pairs, key=lambda pair: rank_of(*pair)):
            if key not in chosen:
                _override(config, key, text)
            elif "stages" in config:
                give_way(config, "", _plain(_merge_defaults(DictConfig({}), path.parent, chosen)))
        refuse_secrets(json.dumps(_plain(config)))
        if "stages" not in config:
            return _plain(config, resolve=True)
        if recipe_type is None:
            raise UserError(
                f"{recipe} has stages, which only `cosmos-ray train` and cosmos_ray.train() run. "
                "Name a recipe without them, such as the config_resolved.yaml of one stage."
            )
        return split(_plain(config), recipe_type)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        reason = str(error).split("\n\n")[0].split("\n    object_type")[0]
        raise UserError(f"{path}: {' '.join(reason.split())}") from error


def _locate(recipe: str) -> tuple[Path, str]:
    shipped, path = shipped_recipes(), Path(recipe).expanduser()
    if path.is_file():
        return path.resolve(), path.stem
    name = recipe.removesuffix(".yaml")
    if name in shipped:
        return shipped[name], name.replace("/", "_")
    raise UserError(
        f"{recipe} is neither a file nor a shipped recipe.{did_you_mean(recipe, shipped)} "
        "`cosmos-ray recipes` lists them."
    )


def _groups_beside(recipe: Path) -> dict[str, list[str]]:
    """The shipped groups, with the options that the user keeps next to the recipe."""
    return {
        group: sorted(
            {*options, *(p.stem for p in (recipe.parent / group).glob("*") if p.suffix in SUFFIXES)}
        )
        for group, options in group_options().items()
    }


def _translated(path: Path, pairs: list[tuple[str, str]]) -> DictConfig:
    """Cosmos-Framework's file, and the overrides in its keys, over its experiment's recipe."""
    tree = read_toml(path)
    theirs = {name: _parse_value(key, text) for key, text in pairs if (name := upstream_key(key))}
    values = Values(tree, theirs)
    recipe = shipped_recipes()[values.experiment.recipe]
    config = _merge_defaults(read_yaml(recipe), recipe.parent, {})
    ours = [key for key, _ in pairs if not upstream_key(key)]
    for key, value in Translation(values, ours).settings.items():
        escaped = json.loads(json.dumps(value).replace("${", r"\\${"))  # it is resolved already
        OmegaConf.update(config, key, escaped, merge=False)
    return config


def _merge_defaults(own: DictConfig, folder: Path, chosen: dict[str, str]) -> DictConfig:
    listed = own.get("defaults") or []
    if isinstance(listed, str | DictConfig | int | float):
        raise ValueError("`defaults` is a list, such as [/grpo/quickstart, _self_]")
    defaults = list(listed)
    if "_self_" not in defaults:
        defaults.append("_self_")
    # Choices come last, so that they win over the recipe's own values.
    defaults += [f"/{group}/{option}" for group, option in chosen.items()]
    primary = own.copy()
    primary.defaults = defaults
    primary.hydra = {"searchpath": search_path(folder, GROUPS, RECIPES)}
    ConfigStore.instance().store(name="cosmos_ray_recipe", node=primary)

    caller = GlobalHydra.instance().hydra  # the calling program may be a Hydra application
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize(config_path=None, version_base="1.3"):
            config = hydra.compose("cosmos_ray_recipe")
    finally:
        GlobalHydra.instance().hydra = caller
    OmegaConf.set_struct(config, False)  # the typed sections judge the keys
    return config


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    key = key.strip().lstrip("+")
    if not equals or not key or key[0] in "-~":
        raise UserError(f"{override}: write an override as key=value, such as rl.max_steps=10.")
    return key, text


def _override(config: DictConfig, key: str, text: str) -> None:
    """As in Hydra, a mapping merges into a mapping, and any other value replaces the old one."""
    _require_stage(config, key, text)
    for parent in itertools.accumulate(key.split(".")[:-1], lambda a, b: f"{a}.{b}"):
        held = OmegaConf.select(config, parent, throw_on_resolution_failure=False)
        if held is not None and not OmegaConf.is_config(held):
            raise UserError(f"{key}: {parent} is {held!r}. Replace it whole: '{parent}={{...}}'.")
    value = _parse_value(key, text)
    give_way(config, key, value)
    old = OmegaConf.select(config, key, throw_on_resolution_failure=False)
    OmegaConf.update(config, key, value, merge=isinstance(value, dict) and OmegaConf.is_dict(old))


def _require_stage(config: DictConfig, key: str, text: str) -> None:
    """A new stage is given whole, or a misspelt name would add one."""
    top, name, *inside = [*key.split("."), ""]
    listed = config.get("stages") if top == "stages" else None
    names = [str(each) for each in listed] if isinstance(listed, DictConfig) else []
    if top == "stages" and name and name not in names and (any(inside) or text[:1] != "{"):
        raise UserError(f"{key}: the recipe has no stage {name}.{did_you_mean(name, names)}")


def _plain(config: DictConfig, resolve: bool = False) -> Any:
    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)


def _parse_value(key: str, text: str) -> Any:
    """Typed keys parse their own text, so `job.name=1.10` and `data.system_prompt=no` stay text."""
    if text.lower() == "null":
        return None
    untyped = "args." in key
    if untyped or text.startswith(("[", "{", "'", '"')):
        try:
            return next(iter(documents_in(text)), None)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{key}: {text} is not a valid list or mapping. Quote it if it is text. ({error})"
            ) from error
    # As a number where that loses nothing, for the sake of `${...}` in an untyped key.
    with contextlib.suppress(ValueError):
        if str(number := json.loads(text)) == text:
            return number
    return text
