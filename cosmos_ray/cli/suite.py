"""Play a suite with a policy, and report its success by task."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Any

from cosmos_ray.cli.flags import add_field, add_flag, add_policy_flags, given_under
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.config.simulator import SimulatorSettings
from cosmos_ray.config.validate import Parts, validate_flags
from cosmos_ray.errors import UserError
from cosmos_ray.evaluation.suite.settings import EvalSettings, PlaySettings, RecordSettings
from cosmos_ray.progress import Console
from cosmos_ray.simulators import GYM, SUITES, suite_of

if TYPE_CHECKING:
    from cosmos_ray.evaluation.suite.match import Venue

_FLAGS = {  # of the simulator's settings
    "name": "suite",
    "args": "simulator_args",
    "workers": "simulators",
    "cpus": "simulator_cpus",
    "timeout_s": "simulator_timeout_s",
}
SECTIONS = ("output_dir", "simulator", "cluster", "policy")


def add_arguments(parser: argparse.ArgumentParser, kind: type[PlaySettings] = EvalSettings) -> None:
    parser.usage = (
        "%(prog)s --suite NAME -o DIR (--checkpoint-path MODEL | --policy-address URL | --scripted)"
    )
    parser.allow_abbrev, names = False, f"{', '.join(SUITES)}, {GYM}ID, or FILE.py:CLASS"
    add_flag(parser, "suite", dest="play.simulator.name", required=True, metavar="NAME", help=names)
    place: dict[str, Any] = {"required": True, "metavar": "DIR", "help": "a folder, or s3://"}
    add_flag(parser, "output_dir", "-o", dest="play.output_dir", **place)
    add_flag(parser, "dry_run", action="store_true", help="count the cases, and stop")
    for key, field in kind.model_fields.items():
        if key not in SECTIONS:
            add_field(parser, key, f"play.{key}", field)
    group = parser.add_argument_group("simulators (docs/simulators.md)")
    for key, field in SimulatorSettings.model_fields.items():
        if key != "name":
            add_field(group, _FLAGS.get(key, key), f"play.simulator.{key}", field)
    group = parser.add_argument_group("Ray (docs/generate.md)")
    for key, field in ClusterSettings.model_fields.items():
        add_field(group, key, f"play.cluster.{key}", field)
    add_policy_flags(parser, "play.policy.", {"seed", "decode_video", "http_400_on_error"})


def settings_from(arguments: argparse.Namespace, kind: type[PlaySettings]) -> Any:
    values = given_under("play", arguments)
    suite = suite_of(values["simulator"]["name"], "--suite")
    values["simulator"].setdefault("lanes", suite.lanes)
    return validate_flags(kind, values, _flag_of)


def _flag_of(key: Parts) -> str:
    section, *inside = key
    name = str(inside[0] if inside and section in SECTIONS else section)
    return _FLAGS.get(name, name) if section == "simulator" else name


def run(
    arguments: argparse.Namespace,
    venue: Venue | None = None,
    kind: type[PlaySettings] = EvalSettings,
) -> int:
    settings = settings_from(arguments, kind)
    with Console() as console:
        from cosmos_ray.evaluation.suite import match, player, recording, scoring
        from cosmos_ray.storage import locate
        from cosmos_ray.storage.lease import lease
        from cosmos_ray.storage.s3_client import patience
        from cosmos_ray.storage.workdir import refuse_as_output

        refuse_as_output(str(folder := locate(settings.output_dir, "-o")), "-o")
        with patience(settings.cluster.storage_timeout_s):
            if folder.is_file():
                raise UserError(f"-o: {folder} is a file.")
            who = player.player_of(settings, console, weights=not arguments.dry_run)
            game = match.Match(settings, who, console)
            game.check()
            if arguments.dry_run:
                return 0
            play = recording.record if kind is RecordSettings else scoring.evaluate
            with lease(folder, console.say, "-o"):
                entries = play(game, settings, folder, venue or match.on_ray)
    if lost := [each for each in entries if each.error]:
        print(
            f"error: the simulator lost {len(lost)} of {len(entries)} episodes, which are not "
            f"counted: {lost[0].error}. The same command plays them again.",
            file=sys.stderr,
        )
    return int(bool(lost))
