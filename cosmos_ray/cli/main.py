"""The `cosmos-ray` command. Each subcommand imports the heavy libraries only when it runs."""

import argparse
import re
import sys
from collections.abc import Sequence

from cosmos_ray import __version__
from cosmos_ray.cli import (
    doctor,
    eval,
    export,
    generate,
    recipes,
    record,
    save,
    serve,
    suite,
    train,
    tune,
    tune_prompt,
    upsample,
)
from cosmos_ray.errors import RunError, UserError

COMMANDS = {
    "train": train,
    "generate": generate,
    "serve": serve,
    "eval": eval,
    "tune": tune,
    "tune-prompt": tune_prompt,
    "record": record,
    "recipes": recipes,
    "export": export,
    "save": save,
    "doctor": doctor,
    "upsample": upsample,
}


def _with_hyphens(words: Sequence[str]) -> list[str]:
    """Cosmos-Framework's flags are also written with underscores."""
    return [re.sub(r"^--[\w.-]+(?==|$)", lambda m: m[0].replace("_", "-"), word) for word in words]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="cosmos-ray", description="Train and post-train models on Ray."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    plays = any(word.partition("=")[0] == "--suite" for word in argv)  # with flags of its own
    for name, command in (COMMANDS | ({"eval": suite} if plays else {})).items():
        own = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        own.set_defaults(run=command.run)
        command.add_arguments(own)
    arguments, rest = parser.parse_known_args(_with_hyphens(argv))
    rest = [word for word in rest if word != "--"]  # Cosmos-Framework's overrides follow one
    if "overrides" in arguments and not any(word.startswith("-") for word in rest):
        arguments.overrides += rest  # those that came after a flag
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(arguments.run(arguments))
    except (UserError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
