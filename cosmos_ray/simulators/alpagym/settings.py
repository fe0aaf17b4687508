"""The `simulator.args` of alpagym."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from cosmos_ray.errors import UserError, did_you_mean

DISTANCE = "distance_to_gt"  # the one term of a reward that is not a metric of the runtime's
_REWARD = {"progress": 1.0, "collision_any": -10.0, "offroad": -5.0, DISTANCE: -0.01}


@dataclass(frozen=True)
class Settings:
    runtime: str = ""
    scenes: Sequence[str] = ()
    host: str = "127.0.0.1"  # where the driver listens; `auto` is the address facing the runtime
    advertise: str | None = None  # the driver's host as the runtime knows it
    port: int | Sequence[int] = 0  # any free one; of [first, last], the first that is free
    timeout_s: float = 600  # for each wait on the runtime
    cameras: Sequence[str] = ("camera_front_wide_120fov",)
    frames: int = 1  # of each camera
    fps: int = 10  # of the waypoints, and of the history's poses
    history: int = 16
    route: int = 20
    prompt: str = "Follow the route."
    reward: Mapping[str, float] = field(default_factory=_REWARD.copy)  # AlpaGym's progress_safety
    failures: Sequence[str] = ("collision_any", "offroad")  # metrics that are 0 in a success
    min_progress: float | None = None  # of a success

    @property
    def ports(self) -> range:
        first, last = (self.port, self.port) if isinstance(self.port, int) else self.port
        return range(first, last + 1)


def checked(args: Mapping[str, Any]) -> Settings:
    known = [each.name for each in fields(Settings)]
    for name in (name for name in args if name not in known):
        hint = did_you_mean(name, known) or f" It takes {', '.join(known)}."
        raise UserError(f"simulator.args: alpagym takes no {name}.{hint}")
    settings = Settings(**args)
    for name, (fits, what) in _RULES.items():
        if not fits(value := getattr(settings, name)):
            instead = f", not {value!r:.80}" * (name in args)
            raise UserError(f"simulator.args.{name}: give {what}{instead}.")
    if settings.host in ("0.0.0.0", "::") and not settings.advertise:
        raise UserError(
            f"simulator.args.advertise: the runtime cannot call {settings.host}. Name this node, "
            "or set host to auto."
        )
    return settings


def _like(pattern: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _whole(low: int, high: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_like(".+"), value))


def _ports(value: Any) -> bool:
    if isinstance(value, list | tuple) and len(value) == 2:
        return all(map(_whole(1, 65535), value)) and value[0] <= value[1]
    return _whole(0, 65535)(value)


def _weights(value: Any) -> bool:
    named = isinstance(value, Mapping) and _names([*value])
    return named and all(map(_number, value.values())) and any(value.values())


_HOST = _like(r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,7}")
_RULES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "runtime": (_like(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}"), "AlpaSim's runtime as HOST:PORT"),
    "scenes": (lambda value: _names(value) and value, "a list of the runtime's scene ids"),
    "host": (_HOST, "an address of this node without a port, or auto"),
    "advertise": (lambda value: value is None or _HOST(value), "a host without a port"),
    "port": (_ports, "a port, [FIRST, LAST], or 0 for any"),
    "timeout_s": (lambda value: _number(value) and 0 < value <= 86400, "seconds, up to 86400"),
    "cameras": (_names, "a list of the cameras' logical ids"),
    "frames": (_whole(1, 16), "a number from 1 to 16"),
    "fps": (_whole(1, 1000), "a whole number from 1 to 1000"),
    "history": (_whole(1, 1000), "a number of poses from 1 to 1000"),
    "route": (_whole(1, 1000), "a number of waypoints from 1 to 1000"),
    "prompt": (lambda value: isinstance(value, str), "a text"),
    "reward": (_weights, "weights by metric, such as {progress: 1, offroad: -5}"),
    "failures": (_names, "a list of metrics"),
    "min_progress": (lambda value: value is None or _number(value), "a number"),
}
