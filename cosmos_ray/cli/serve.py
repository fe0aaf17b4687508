"""Serve a checkpoint: generation, chat, a robot's policy or a reward, as it offers."""

import argparse
import os
import re
from typing import Any

from cosmos_ray.cli.flags import add_field, add_flag, add_policy_flags, flag_of, given_under
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails import GuardrailSettings
from cosmos_ray.inference.upsampling import UpsamplerSettings
from cosmos_ray.progress import Console
from cosmos_ray.serving.settings import (
    AppSettings,
    Batching,
    Checkpoint,
    Limits,
    ModelEntry,
    ServeSettings,
    read_settings,
)

_SCALING = {
    "min_replicas": "default 1; with 0, an idle model frees its GPU",
    "max_replicas": "default: as many as --min-replicas",
    "target_ongoing_requests": "for each replica; more of them add a replica",
    "upscale_delay_s": "default 5",
    "downscale_delay_s": "default 600",
}
_ELSEWHERE = {"limits", "checkpoint_path", "guardrails", "upsampler", "setup"}
_ELSEWHERE |= {"autoscaling_config", "user_config", "policy", "reward", "scoring"}
_GROUPS: list[tuple[str, str, Any]] = [  # a title, the place of its values, and their fields
    ("server", "app.", AppSettings),
    ("limits", "app.limits.", Limits),
    ("replicas", "entry.", ModelEntry),
    ("batches", "entry.user_config.", Batching),
    ("model", "setup.", Checkpoint),
    ("guardrails (docs/guardrails.md)", "setup.guardrails.", GuardrailSettings),
    ("prompt upsampling (docs/upsampling.md)", "setup.upsampler.", UpsamplerSettings),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = "%(prog)s --checkpoint-path MODEL... [flags]", False
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    kinds = "a Hub name, a folder, a run or an adapter; local or s3://"
    add_flag(parser, "checkpoint_path", metavar="MODEL", help=kinds, **many)
    add_flag(parser, "name", help="one for each model; default: its folder's", **many)
    add_flag(parser, "reward", metavar="FUNCTION", help="built in, or FILE.py:NAME", **many)
    add_flag(parser, "host", default="127.0.0.1", help="any but loopback needs COSMOS_RAY_TOKEN")
    add_flag(parser, "port", type=int, default=8000)
    add_flag(parser, "address", help="of a Ray cluster; default: RAY_ADDRESS, or an embedded Ray")
    add_flag(parser, "dashboard", action="store_true", help="start Ray's dashboard too")
    add_flag(parser, "dry_run", action="store_true", help="print the endpoints, and stop")
    groups, quiet = {}, {"default": argparse.SUPPRESS, "metavar": "X"}
    for title, place, section in _GROUPS:
        groups[place] = parser.add_argument_group(title)
        for key, field in section.model_fields.items():
            if key not in _ELSEWHERE:
                add_field(groups[place], _flag(place + key), place + key, field)
    for key, about in _SCALING.items():
        add_flag(groups["entry."], key, dest=f"entry.autoscaling_config.{key}", help=about, **quiet)
    add_policy_flags(parser, "entry.policy.", set())


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.port < 2**16:
        raise UserError(f"--port: {arguments.port} is not between 1 and 65535.")
    with Console(errors=True) as console:
        from cosmos_ray.serving import launch
        from cosmos_ray.serving.app import posts_for
        from cosmos_ray.serving.catalog import describe_all

        launch.check_address(arguments.host)
        settings, address = settings_from(arguments), (arguments.host, arguments.port)
        console.doing(f"looking at {', '.join(settings.models)}")
        models = describe_all(settings)
        # This checks the scaling and the layouts before Ray starts.
        posts_for(models, settings.app, "cpu" if settings.app.device == "cpu" else "cuda")
    lines = launch.addresses(settings.app, models, *address)
    if arguments.dry_run:
        Console().say("\n".join(lines))
        return 0
    cluster = ClusterSettings(address=arguments.address, dashboard=arguments.dashboard)
    launch.run(settings.app, models, address, cluster, Console())
    return 0


def settings_from(arguments: argparse.Namespace) -> ServeSettings:
    entry, setup = given_under("entry", arguments), given_under("setup", arguments)
    scaling = entry.setdefault("autoscaling_config", {})
    if scaling.get("min_replicas") == "0":  # so that a model that cannot load fails now
        scaling |= {"min_replicas": 0, "initial_replicas": 1}
    paths = arguments.checkpoint_path
    entries: list[dict[str, Any]] = [
        entry | {"setup": setup | {"checkpoint_path": path}} for path in paths
    ]
    names = list(map(_name_of, paths))
    if arguments.reward:
        entries.append(entry | {"reward": arguments.reward, "watch": False})
        names.append("reward")
    if not entries:
        raise UserError("Give --checkpoint-path, or --reward.")
    names = arguments.name or names
    if len(set(names)) != len(entries) or len(names) != len(entries):
        raise UserError(f"--name: give {len(entries)} different names, one for each model.")
    args = {"app": given_under("app", arguments), "models": dict(zip(names, entries, strict=True))}
    return read_settings(args, lambda key: _spelled(key, names))


def _name_of(path: str) -> str:
    whole = path if "://" in path else os.path.abspath(path)
    name = whole.rstrip("/").removesuffix("/export").rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-_.")[:100] or "model"


def _flag(place: str) -> str:
    if place.startswith("app.limits."):
        return f"max_{place.rpartition('.')[2]}"
    inside = place.partition(".")[2]
    return flag_of(inside) if place.startswith("setup.") else inside.rpartition(".")[2]


def _spelled(key: str, names: list[str]) -> str:
    for name in names:
        key = key.replace(f"models.{name}.setup", "setup").replace(f"models.{name}", "entry")
    key = re.sub(r"\.\d+$", "", key)
    return "--name" if key.endswith("[key]") else f"--{_flag(key).replace('_', '-')}"
