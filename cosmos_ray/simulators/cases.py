"""From settings to cases, and to what a simulator's actor is built from. Nothing is started."""

import re
from collections.abc import Sequence
from pathlib import Path

from cosmos_ray import extras
from cosmos_ray.cluster.layout import Demand
from cosmos_ray.cluster.runtime_env import check_runtime_env
from cosmos_ray.config.conventions import Client, Conventions
from cosmos_ray.config.simulator import MAX_CASES, SimulatorSettings
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.episodes import Sight, Staging
from cosmos_ray.protocols.simulator import Case
from cosmos_ray.simulators import Suite, suite_of

SIMULATOR = "cosmos_ray.workers.simulator:SimulatorWorker"


def cases_of(
    suite: Suite, tasks: Sequence[int] | None, starts: Sequence[int], keys: tuple[str, str]
) -> list[Case]:
    """Start by start, so that the first few of them cover the tasks evenly."""
    tasks = tasks or range(suite.tasks or 1)
    for key, numbers, count in zip(keys, (tasks, starts), (suite.tasks, suite.starts), strict=True):
        if count and max(numbers) >= count:
            raise UserError(f"{key}: this simulator has 0 to {count - 1}, and no {max(numbers)}.")
    if len(tasks) * len(starts) > MAX_CASES:
        raise UserError(f"{' and '.join(keys)} make over {MAX_CASES:,} cases.")
    return [Case(task, start) for start in starts for task in tasks]


def own_file(settings: SimulatorSettings, key: str) -> Path | None:
    """Of a simulator that a user wrote."""
    if not (name := re.sub(r"(?i)^gym:", "", settings.name).rpartition(":")[0]).endswith(".py"):
        return None
    if not Path(name).is_file():
        raise UserError(f"{key}: there is no file {name}.")
    return Path(name)


def require_installed(settings: SimulatorSettings) -> None:
    """For actors on this machine. With a `runtime_env`, only they can tell."""
    if (extra := suite_of(settings.name, "simulator.name").extra) and not settings.runtime_env:
        extras.require(extra, f"The simulator {settings.name}")


def demand_of(settings: SimulatorSettings) -> Demand:
    check_runtime_env(settings.runtime_env, "simulator.runtime_env")
    suite_of(settings.name, "simulator.name")
    return Demand("simulator", settings.workers, settings.cpus, False, settings.runtime_env)


def sight_of(rules: Conventions | Client) -> Sight:
    """Cameras render at the height that the policy was trained on."""
    return Sight(
        rules.camera_keys, rules.state_keys, rules.image_height, rules.history_length, rules.fps
    )


def staging_of(settings: SimulatorSettings, sight: Sight) -> Staging:
    suite, limit = suite_of(settings.name, "simulator.name"), settings.max_steps
    told = {suite.limit_arg: limit} if suite.limit_arg and limit else {}
    return Staging(
        suite.factory, told | settings.args | suite.args, limit or suite.max_steps, sight
    )
