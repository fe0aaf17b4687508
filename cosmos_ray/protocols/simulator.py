"""A simulator plays one episode at a time. It may run where only NumPy and Ray are installed."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

View = dict[str, Any]  # what a robot's client would send: `prompt`, pictures and numbers, by key


@dataclass(frozen=True, order=True)
class Case:
    """All that fixes how an episode begins, whatever the simulator has played before."""

    task: int
    start: int  # the number of an initial state, or a seed

    def __str__(self) -> str:
        return f"task {self.task}, start {self.start}"


@dataclass(frozen=True)
class Step:
    reward: float = 0.0
    success: bool = False
    ended: bool = False  # nothing can follow
    truncated: bool = False  # by a time limit of the simulator's own


class Simulator(Protocol):
    """Built from `simulator.args`. A mistake in those, or in a command's shape, is a `UserError`.

    Any other exception is the simulator's own failure, and the episode is played again. It may
    also have `demonstrate()`, which gives a scripted controller's next command; `close()`; and
    `takes_chunks = True`, if one step takes all the commands of a decision, as [T, D].
    """

    cameras: tuple[str, ...]  # their keys in a view; the first is the one that videos show
    sensors: tuple[str, ...]  # the keys of the numbers that a robot would send
    fps: int  # commands in a second

    def reset(self, case: Case) -> None: ...

    def observe(self, keys: Collection[str], side: int) -> View:
        """`prompt`, and at least those of `keys` that it has. It renders no other camera.

        Pictures are upright bytes [H, W, 3], `side` pixels high if it can choose. Numbers are [D].
        """

    def step(self, command: np.ndarray) -> Step: ...
