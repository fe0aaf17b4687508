"""Which simulator runs, in how many actors, and on which cases."""

import itertools
import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
)

from cosmos_ray.config.base import GroupSettings, Text
from cosmos_ray.plugins import anchor

MAX_CASES = 1_000_000
_RANGE = re.compile(r"(\d{1,9})(?:(?:-|\u2013|\.\.)(\d{1,9}))?")


def _spelled_out(value: Any) -> list[int]:
    """From `3`, `0-9`, `0-4,7` or a list of such."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    numbers: list[int] = []
    for part in re.split(r"[\s,;]+", re.sub(r"\s*(-|\u2013|\.\.)\s*", r"\1", text).strip(" ,;[]")):
        if not (ends := _RANGE.fullmatch(part)) or int(ends[1]) > int(ends[2] or ends[1]):
            raise ValueError(f"write numbers and ranges, such as 0-4,7, not {text!r:.80}")
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        if len(numbers) + len(span) > MAX_CASES:
            raise ValueError(f"it names over {MAX_CASES:,} numbers")
        numbers += span
    return sorted(set(numbers))


def as_ranges(numbers: tuple[int, ...]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


def _anchored(name: str) -> str:
    kind = name[:4] if name.lower().startswith("gym:") else ""
    return kind + anchor(name.removeprefix(kind))


Numbers = Annotated[tuple[int, ...], BeforeValidator(_spelled_out), PlainSerializer(as_ranges)]


class SimulatorSettings(GroupSettings):
    name: Annotated[Text, AfterValidator(_anchored)]
    args: dict[str, Any] = Field({}, description="of the simulator's class")
    workers: Annotated[int, Field(ge=1, le=4096)] = 2
    lanes: Annotated[int, Field(ge=1, le=4096)] = Field(1, description="episodes in each actor")
    max_steps: PositiveInt | None = Field(None, description="of an episode; default: the suite's")
    timeout_s: PositiveFloat = Field(300, description="after which a silent actor is replaced")
    retries: Annotated[int, Field(ge=0, le=10)] = Field(2, description="of a case, after errors")
    runtime_env: dict[str, Any] = Field({}, description="Ray's, for these actors")
