"""A recipe's `stages`: each is the shared keys with its own over them."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel

from cosmos_ray.errors import UserError, blamed_on

Tree = dict[str, Any]
RecipeType = Callable[[object], type[BaseModel]]  # from the value of `algorithm`

START = "${start:}"
REFERENCE = re.compile(r"\$\{(start|stage|stage_export):([^}]*)\}")
# Where the whole run starts, so a later stage does not inherit them.
_OF_THE_START = (
    *(f"model.{key}" for key in ("path", "revision", "from_scratch", "reinit", "base")),
    *("model.use_ema_weights", "rl.adapters.path", "rl.resume"),
)
_OF_THE_WHOLE = ("job", "stages", "defaults", "cluster.address", "cluster.dashboard")

# These stay as they are written, until the run knows the places.
OmegaConf.register_new_resolver("start", lambda: START, replace=True)
OmegaConf.register_new_resolver("stage", lambda name: f"${{stage:{name}}}", replace=True)
OmegaConf.register_new_resolver(
    "stage_export", lambda name: f"${{stage_export:{name}}}", replace=True
)


def rank_of(key: str, text: str) -> int:
    """Overrides apply in this order: those that drop a stage, plain ones, a stage's own."""
    if key.split(".")[0] != "stages":
        return 1
    return 0 if key.count(".") == 1 and text.lower() == "null" else 2


def give_way(config: DictConfig, key: str, value: Any) -> None:
    """A plain key from the command line holds for every stage, so theirs is taken out."""
    if not isinstance(stages := config.get("stages"), DictConfig):
        return
    listed = [own for _, own in stages.items_ex(resolve=False) if own is not None]
    for leaf, _ in leaves(value, key):
        for own in listed[: 1 if leaf in _OF_THE_START else None]:
            _remove(own, leaf)


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from leaves(child, f"{key}.{name}".lstrip("."))
    else:
        yield key, tree


def split(tree: Tree, recipe_type: RecipeType) -> Tree:
    """From a recipe as it is written to its `about`, its `job`, and each stage in full."""
    stages, kinds = _listed(tree["stages"]), {}
    shared = {key: value for key, value in tree.items() if key not in ("about", "stages")}
    for name, own in stages.items():
        with blamed_on(f"stage {name}"):
            kinds[name] = recipe_type(own.get("algorithm", shared.get("algorithm")))
    whole: Tree = {}
    for before, (name, own) in zip([None, *stages], stages.items(), strict=False):
        inherited = copy.deepcopy(shared)
        if before:
            for key in _OF_THE_START:
                _remove(inherited, key)
            inherited = _merged(inherited, {"model": {"path": f"${{stage:{before}}}"}})
        values = _merged(_suited(inherited, kinds[name], [*kinds.values()]), own)
        whole[name] = _resolved(_without_null_sections(values, kinds[name]), tree)
    top = _resolved({key: tree[key] for key in ("about", "job") if key in tree}, tree)
    return top | {"stages": whole}


def _listed(stages: Any) -> dict[str, Tree]:
    if not isinstance(stages, dict) or all(own is None for own in stages.values()):
        raise UserError("stages: give a mapping from each stage's name to its own keys.")
    listed = {name: own for name, own in stages.items() if own is not None}
    for name, own in listed.items():
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", name):
            raise UserError(
                f"stages.{name}: a stage's name is a small letter, then small letters, digits, "
                "_ or -."
            )
        if not isinstance(own, dict):
            raise UserError(f"stages.{name}: is a section of keys, not the value {own!r:.200}.")
        for key, _ in leaves(own):
            if any(f"{key}.".startswith(f"{each}.") for each in _OF_THE_WHOLE):
                raise UserError(
                    f"stages.{name}.{key}: this is for the whole run. Set it outside `stages`."
                )
    return listed


def _remove(tree: Any, key: str) -> None:
    name, _, rest = key.partition(".")
    if isinstance(tree, DictConfig) and name in tree.keys():  # noqa: SIM118  # `in` resolves it
        child = dict(tree.items_ex(resolve=False))[name]
    elif isinstance(tree, dict) and name in tree:
        child = tree[name]
    else:
        return
    if rest:
        _remove(child, rest)
    else:
        del tree[name]


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def _section(kind: type[BaseModel], key: str) -> type[BaseModel] | None:
    found = kind.model_fields[key].annotation if key in kind.model_fields else None
    return found if isinstance(found, type) and issubclass(found, BaseModel) else None


def _suited(shared: Tree, kind: type[BaseModel], kinds: Sequence[type[BaseModel]]) -> Tree:
    """Without the keys that only other stages' algorithms have. One that none has is a mistake."""
    kept = {}
    for key, value in shared.items():
        if (section := _section(kind, key)) and isinstance(value, dict):
            kept[key] = _suited(value, section, [s for k in kinds if (s := _section(k, key))])
        elif key in kind.model_fields or not any(key in each.model_fields for each in kinds):
            kept[key] = value
    return kept


def _without_null_sections(values: Tree, kind: type[BaseModel]) -> Tree:
    kept = {}
    for key, value in values.items():
        if (section := _section(kind, key)) and isinstance(value, dict):
            kept[key] = _without_null_sections(value, section)
        elif not (section and value is None):
            kept[key] = value
    return kept


def _resolved(values: Tree, tree: Tree) -> Tree:
    """`${key}` means the value in `values`, or else in the recipe's own sections."""
    config = OmegaConf.create(tree | values)
    return {
        key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := config[key])
        else value
        for key in values
    }
