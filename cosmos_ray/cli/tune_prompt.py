"""Search for a reasoner's best system prompt, through an OpenAI-style endpoint."""

import argparse
from typing import Any

from pydantic import ValidationError

from cosmos_ray import extras
from cosmos_ray.cli.flags import add_field, add_flag, given_under
from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.config.validate import explain_value
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Console
from cosmos_ray.tuning.prompts.settings import DATA_KEYS, TASK, PromptSettings, in_flags

_REQUIRED = {
    "output_dir": ("DIR", "a folder, or s3://"),
    "train": ("ROWS", "that prompts are written from: a file, pattern, folder or Hub data set"),
    "validation": ("ROWS", "that choose the best prompt"),
    "test": ("ROWS", "that only score it, beside the baseline"),
    "endpoint_url": ("URL", f"its token goes in {TASK.token_variable}"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --train ROWS --validation ROWS --test ROWS --endpoint-url URL -o DIR [flags]"
    )
    parser.allow_abbrev = False
    for key, (metavar, about) in _REQUIRED.items():
        form: dict[str, Any] = {"required": True, "metavar": metavar, "help": about}
        add_flag(parser, key, *["-o"] * (key == "output_dir"), dest=f"tune.{key}", **form)
    add_flag(parser, "dry_run", action="store_true", help="check the rows and flags; send nothing")
    for key, field in PromptSettings.model_fields.items():
        if key not in (*_REQUIRED, "data"):
            add_field(parser, key, f"tune.{key}", field)
    group = parser.add_argument_group("reading the rows (docs/data.md)")
    for key in DATA_KEYS:
        add_field(group, key, f"tune.data.{key}", DataSettings.model_fields[key])


def settings_from(arguments: argparse.Namespace) -> PromptSettings:
    values = given_under("tune", arguments)
    data = {key: None if text == "null" else text for key, text in values.get("data", {}).items()}
    try:
        return PromptSettings.model_validate(values | {"data": data | {"path": values["train"]}})
    except ValidationError as error:
        key, *inside = (problem := error.errors()[0])["loc"]
        flag = f"--{inside[0] if key == 'data' else key}".replace("_", "-")
        within = f" {inside[-1]}" if key == "reward" and inside[1:] else ""
        raise UserError(explain_value(flag + within, problem)) from None


def run(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    extras.require("tune", "tune-prompt")
    with Console() as console:
        from cosmos_ray.storage.s3_client import patience
        from cosmos_ray.tuning.prompts.driver import tune

        try:
            with patience(ClusterSettings().storage_timeout_s):
                tune(settings, console, arguments.dry_run)
        except UserError as error:
            raise UserError(in_flags(str(error))) from None
    return 0
