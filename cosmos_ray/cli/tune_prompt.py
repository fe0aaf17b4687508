"""Search for a reasoner's best system prompt, through an OpenAI-style endpoint."""

import argparse
from typing import Any

from cosmos_ray import extras
from cosmos_ray.cli.flags import add_field, add_flag, given_under
from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.config.validate import Parts, checked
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
    values |= {"data": data | {"path": values["train"]}}
    return checked(PromptSettings, values, _flag_of)


def _flag_of(key: Parts) -> str:
    name, *inside = key
    flag = f"--{inside[0] if name == 'data' else name}".replace("_", "-")
    return f"{flag} {inside[-1]}" if name == "reward" and inside[1:] else flag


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
