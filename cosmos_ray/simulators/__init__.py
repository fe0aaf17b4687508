"""Simulators by name. Importing this package loads none of them."""

from dataclasses import dataclass, field
from typing import Any

from cosmos_ray.errors import UserError, did_you_mean

GYM = "gym:"


@dataclass(frozen=True)
class Suite:
    """What is known of a simulator without starting it, perhaps in another environment."""

    factory: str  # its class
    args: dict[str, Any] = field(default_factory=dict)
    tasks: int | None = None  # None if only the simulator knows
    starts: int | None = None  # for each task; None if any seed will do
    max_steps: int = 1000
    lanes: int = 1  # that `eval` and `record` give an actor
    limit_arg: str | None = None  # by which it learns of a limit that a user sets
    extra: str | None = None  # that its actors need


_LIBERO = {  # tasks, and the step limits that published figures use
    "libero_spatial": (10, 220),
    "libero_object": (10, 280),
    "libero_goal": (10, 300),
    "libero_10": (10, 520),
    "libero_90": (90, 400),
}
SUITES = {
    name: Suite(
        f"{__name__}.libero.simulator:Libero", {"suite": name}, tasks, 50, limit, extra="libero"
    )
    for name, (tasks, limit) in _LIBERO.items()
} | {
    "push": Suite(f"{__name__}.push:Push", tasks=1, max_steps=48, lanes=32),
    "alpagym": Suite(f"{__name__}.alpagym.simulator:AlpaGym", extra="alpagym"),
}


def suite_of(name: str, key: str) -> Suite:
    if name[: len(GYM)].lower() == GYM:
        args, limit = {"id": name[len(GYM) :]}, "max_episode_steps"
        return Suite(
            f"{__name__}.gym:Gym", args, tasks=1, max_steps=100_000, limit_arg=limit, extra="gym"
        )
    if suite := SUITES.get(name.strip().lower().replace("-", "_")):
        return suite
    if ":" in name:
        return Suite(name)
    raise UserError(
        f"{key}: there is no simulator {name!r:.80}.{did_you_mean(name.lower(), SUITES)} Name one "
        f"of {', '.join(SUITES)}, {GYM}ID, or FILE.py:CLASS."
    )
