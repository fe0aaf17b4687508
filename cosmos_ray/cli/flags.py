"""Flags that are made from the fields of settings."""

import argparse
import json
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from cosmos_ray.config.conventions import STATE_STATISTICS, STATISTICS, Conventions

_SPELLINGS = {
    "guardrails.enabled": "guardrails",
    "guardrails.offload": "offload_guardrail_models",
    "guardrails.": "guardrail_",
    "upsampler.": "upsampler_",
    "cluster.": "",
}


def flag_of(setting: str) -> str:
    start = next((start for start in _SPELLINGS if setting.startswith(start)), "")
    return _SPELLINGS.get(start, "") + setting.removeprefix(start)


def add_field(group: Any, key: str, dest: str, field: FieldInfo, *short: str) -> None:
    """Values stay text, for the settings' own checks."""
    kinds = set(_kinds(field.annotation))
    form: dict[str, Any] = {"metavar": "X"}
    if bool in kinds or False in get_args(field.annotation):
        form = {"action": argparse.BooleanOptionalAction}
    elif tuple in kinds:
        form["nargs"] = "+"
    elif field.annotation and get_origin(field.annotation) is dict:
        form = {"metavar": "JSON", "type": json.loads}
    if choices := [each for each in kinds if isinstance(each, str)]:
        form["metavar"] = "|".join(sorted(choices))
    add_flag(
        group, key, *short, dest=dest, default=argparse.SUPPRESS, help=field.description, **form
    )


def add_policy_flags(parser: argparse.ArgumentParser, place: str, without: set[str]) -> None:
    group = parser.add_argument_group("a policy's conventions (docs/policies.md)")
    quiet = {"default": argparse.SUPPRESS, "metavar": "X"}
    add_flag(group, "policy", dest=f"{place}preset", help="droid or libero", **quiet)
    add_flag(group, "policy_file", dest=f"{place}file", help="JSON or YAML", **quiet)
    for key, field in Conventions.model_fields.items():
        if key not in without | STATISTICS | STATE_STATISTICS:
            add_field(group, key, place + key, field)


def _kinds(annotation: Any) -> Iterator[Any]:
    if (origin := get_origin(annotation)) in (tuple, dict) or not get_args(annotation):
        yield origin or annotation
    else:
        yield from (kind for each in get_args(annotation) for kind in _kinds(each))


def add_flag(group: Any, key: str, *short: str, **options: Any) -> None:
    group.add_argument(*short, f"--{key.replace('_', '-')}", **options)


def given_under(prefix: str, arguments: argparse.Namespace) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for dest, value in vars(arguments).items():
        first, *path = dest.split(".")
        if first == prefix and path:
            (values.setdefault(path[0], {}) if path[1:] else values)[path[-1]] = value
    return values
