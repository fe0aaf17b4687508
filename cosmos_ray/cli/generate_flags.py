"""The flags of `generate`: one for each setting, and one for each field of a sample."""

import argparse
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cosmos_ray.cli.flags import add_field, add_flag, flag_of, given_under
from cosmos_ray.config.controls import HINTS
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.config.validate import dotted, validate_flags
from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails import GuardrailSettings
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.settings import BatchOptions, GenerateSettings, ModelOptions
from cosmos_ray.inference.upsampling import UpsamplerSettings

_SECTIONS: dict[str, tuple[str, type[BaseModel]]] = {  # by title: its place in the settings
    "model": ("", ModelOptions),
    "batch": ("", BatchOptions),
    "Ray (docs/generate.md)": ("cluster.", ClusterSettings),
    "guardrails (docs/guardrails.md)": ("guardrails.", GuardrailSettings),
    "prompt upsampling (docs/upsampling.md)": ("upsampler.", UpsamplerSettings),
}
_OWN_CONFIG = "the model's config comes from the checkpoint, in Diffusers' layout"
# Cosmos-Framework's other flags: the values that change nothing, and why no other is taken.
_FIXED: dict[str, tuple[tuple[str, ...], str]] = {
    **dict.fromkeys(("config_file", "experiment", "experiment_overrides"), ((), _OWN_CONFIG)),
    "use_ema_weights": (("true",), "a checkpoint in Diffusers' layout holds one set of weights"),
}


def add_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.usage = "%(prog)s -i FILE... -o DIR --checkpoint-path MODEL [flags]"
    parser.allow_abbrev, quiet = False, argparse.SUPPRESS
    files = {"nargs": "+", "action": "extend", "metavar": "FILE", "required": required}
    add_flag(parser, "input_files", "-i", **files, help="JSON, JSONL or YAML samples; or patterns")
    add_flag(parser, "output_dir", "-o", required=True, metavar="DIR", help="a folder, or s3://")
    names = "Cosmos3-Edge, -Nano or -Super; a Hub name, a folder or s3://"
    add_flag(parser, "checkpoint_path", required=required, metavar="MODEL", help=names)
    add_flag(parser, "dry_run", action="store_true", help="print each resolved sample, and stop")
    for title, (place, section) in _SECTIONS.items():
        group = parser.add_argument_group(title)
        for key, field in section.model_fields.items():
            add_field(group, flag_of(place + key), f"setting.{place}{key}", field)
    group = parser.add_argument_group("for every sample, over its file (docs/samples.md)")
    for key, field in _sample_fields():
        add_field(group, key, f"sample.{key}", field, *["-n"] * (key == "num_outputs"))
    for key in (*_FIXED, "pickle_file", "tensors_file"):
        form: Any = {"nargs": "+"} if key == "experiment_overrides" else {}
        form = {"action": argparse.BooleanOptionalAction} if key == "use_ema_weights" else form
        place = "fixed" if key in _FIXED else "sample"
        add_flag(parser, key, dest=f"{place}.{key}", default=quiet, help=quiet, **form)


def settings_from(arguments: argparse.Namespace) -> GenerateSettings:
    for key, value in given_under("fixed", arguments).items():
        if str(value).lower() not in _FIXED[key][0]:
            flag = "no-" * (value is False) + key.replace("_", "-")
            raise UserError(f"--{flag} is not supported like this: {_FIXED[key][1]}.")
    named = {"checkpoint_path": arguments.checkpoint_path, "output_dir": arguments.output_dir}
    values = given_under("setting", arguments) | named
    return validate_flags(GenerateSettings, values, lambda key: flag_of(dotted(key[:2])))


def sample_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return given_under("sample", arguments)


def _sample_fields() -> Iterator[tuple[str, FieldInfo]]:
    for key, field in Sample.model_fields.items():
        if key in HINTS:
            inside = get_args(field.annotation)[0].model_fields
            yield from ((f"{key}.{name}", each) for name, each in inside.items())
        elif key != "output_dir":
            yield key, field
