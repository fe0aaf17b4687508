"""What passes between the loop that plays episodes, its simulators and its policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cosmos_ray.protocols.batch import Handle
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.protocols.simulator import Case


@dataclass(frozen=True)
class Sight:
    """What a policy looks at. None stands for all that the simulator has of that kind."""

    cameras: tuple[str, ...] | None = None
    sensors: tuple[str, ...] | None = None
    side: int = 256
    history: int = 1  # steps of each sensor
    fps: int | None = None  # that it was trained at


@dataclass(frozen=True)
class Staging:
    """What a simulator's actor is built from. Its environment may lack Pydantic."""

    factory: str
    args: dict[str, Any]
    max_steps: int
    sight: Sight
    recorded: tuple[str, ...] | None = ()  # the keys kept at every step; None for all


@dataclass(frozen=True)
class Offer:
    """What a simulator says of itself."""

    cameras: tuple[str, ...]
    sensors: tuple[str, ...]
    fps: int


@dataclass(frozen=True)
class Order:
    """One episode to play. Its `seed` is the policy's."""

    id: int
    case: Case
    seed: int
    filmed: bool = False
    looks_last: bool = False  # after a time limit, the policy says what the state is worth


class Report(NamedTuple):
    """Of one lane's turn. Its `view`, and at the end its `film` and `record`, are in a payload."""

    reward: float = 0.0
    steps: int = 0
    over: bool = False
    success: bool = False
    truncated: bool = False
    prompt: str = ""
    error: str = ""


@dataclass
class Episode:
    order: Order
    rewards: list[float] = field(default_factory=list)  # by decision
    values: list[float] = field(default_factory=list)  # likewise, and perhaps one after the last
    last: Report = field(default_factory=Report)
    ending: Handle | None = None
    lane: int = 0  # its key in `ending`

    @property
    def reward(self) -> float:
        return sum(self.rewards)

    def kept(self, name: str) -> Any:
        return self.ending.get()[self.lane].get(name) if self.ending else None


class Look(NamedTuple):
    """A view that awaits the policy."""

    handle: Handle
    lane: int  # its key there
    episode: int
    turn: int
    seed: int

    @staticmethod
    def seed_of(order: Order, turn: int) -> int:
        return seed_for(order.seed, "decision", order.case.task, order.case.start, turn)


class Answer(NamedTuple):
    commands: np.ndarray | None  # [T, D]; None leaves them to the simulator's script
    value: float = 0.0


class Pilot:
    """Who answers the simulators. This one leaves every move to their script."""

    engines = 1  # how many batches it can work on at once

    async def decide(self, cohort: int, looks: Sequence[Look]) -> list[Answer]:
        return [Answer(None)] * len(looks)

    async def rest(self) -> None:
        """The episodes are over, and so is their event loop."""


def views_of(looks: Sequence[Look]) -> list[dict[str, Any]]:
    payloads = {
        key: handle.get() for key, handle in {id(x.handle): x.handle for x in looks}.items()
    }
    return [payloads[id(look.handle)][look.lane]["view"] for look in looks]


def decision_id(episode: int, turn: int) -> int:
    return seed_for("decision", episode, turn)
