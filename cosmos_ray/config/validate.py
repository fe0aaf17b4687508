"""Check a composed recipe against its typed sections, in words that a user can act on."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from cosmos_ray.errors import UserError, did_you_mean

T = TypeVar("T", bound=BaseModel)
Parts = tuple[int | str, ...]  # of a key

# Cosmos-Framework's keys that have another name here.
_RENAMED = {
    "grid": "trainer.workers",
    "rl.data": "data.path",
    "rl.grad_accum": "trainer.micro_batch_tokens",
    "rl.micro_batch_per_replica": "trainer.micro_batch_tokens",
    "rl.param_dtype": "trainer.param_dtype",
    "rl.init_from": "model.path",
    "rl.keep_optim_last": "rl.keep_model_last",
    "rollout.name_or_path": "model.path",
    "teacher.name_or_path": "teacher.path",
    "rollout.seed": "rl.seed",
    "data.name": "data.path",
}


def dotted(key: Parts) -> str:
    return ".".join(map(str, key))


def under(*section: str) -> Callable[[Parts], str]:
    return lambda key: dotted((*section, *key))


def validate(recipe_type: type[T], values: dict[str, Any]) -> T:
    try:
        return recipe_type.model_validate(values)
    except ValidationError as error:
        known = list(dotted_keys(recipe_type))
        problems = [_explain(problem, known) for problem in error.errors()]
        raise UserError("\n".join(problems)) from None


def checked(
    kind: type[T], values: Any, named: Callable[[Parts], str] = dotted, if_missing: str = ""
) -> T:
    """Tells the first problem alone. `named` gives a key as the user knows it."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = named(problem["loc"]) or "its content"
    if problem["type"] == "missing":
        raise UserError(f"{key}: required. {if_missing}".strip())
    if problem["type"] == "extra_forbidden":
        hint = did_you_mean(str(problem["loc"][-1]), _names_in(kind))
        raise UserError(f"{key}: no such key here.{hint}")
    raise UserError(explain_value(key, problem))


def validate_flags(
    kind: type[T], values: Any, flag_of: Callable[[Parts], object] = itemgetter(0)
) -> T:
    """For settings that flags give: by default, each field has the flag of its name."""
    return checked(kind, values, lambda key: f"--{flag_of(key)}".replace("_", "-"))


def _names_in(annotation: Any) -> Iterator[str]:
    """Of the fields at any depth."""
    for name, field in getattr(annotation, "model_fields", {}).items():
        yield name
        yield from _names_in(field.annotation)
    for inner in get_args(annotation):
        yield from _names_in(inner)


def dotted_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from dotted_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _explain(problem: Mapping[str, Any], known: list[str]) -> str:
    key, value = dotted(problem["loc"]), problem["input"]
    if problem["type"] == "extra_forbidden":
        if "." in str(problem["loc"][-1]):
            return f"{key}: in YAML, nest each part of a dotted key under the one before."
        if key in _RENAMED:
            return f"{key}: no such key. Use {_RENAMED[key]}."
        while isinstance(value, dict) and value:
            child, value = next(iter(value.items()))
            key = f"{key}.{child}"
        elsewhere = [name for name in known if name.split(".")[-1] == key.split(".")[-1].lower()]
        hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key, known)
        return f"{key}: no such key for this algorithm.{hint}"
    if problem["type"] == "missing":
        key = f"{key}.path" if f"{key}.path" in known else key
        return f"{key}: required. Set it in the recipe, or add {key}=... to the command."
    return explain_value(key, problem)


def explain_value(key: str, problem: Mapping[str, Any]) -> str:
    shown = f"{problem['input']!r:.200}"
    if problem["type"] == "value_error":
        return f"{key or 'recipe'}: {problem['ctx']['error']}."
    if problem["type"] == "model_type":
        return f"{key}: is a section of keys, not the value {shown}."
    return f"{key}: {problem['msg']}, not {shown}."
