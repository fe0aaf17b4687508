"""A finger pushes a puck onto a goal. It needs no download, and takes microseconds a step."""

import math
from collections.abc import Collection

import numpy as np

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.simulator import Case, Step, View

FINGER, PUCK, GOAL, SPEED = 0.06, 0.14, 0.12, 0.08  # radii and a step's length; the table is 2 wide
_TOUCH = FINGER + PUCK
_IMAGE, _STATE = "observation/image", "observation/state"


class Push:
    """Places are complex numbers. A command is the finger's velocity, each part from -1 to 1."""

    cameras, sensors, fps = (_IMAGE,), (_STATE,), 10

    def reset(self, case: Case) -> None:
        x, y, heading, side, far = np.random.default_rng([case.task, case.start]).uniform(-1, 1, 5)
        self._puck = complex(x, y) * 0.25
        way = np.exp(1j * math.pi * heading)
        self._goal = self._puck + way * (0.5 + 0.1 * far)
        self._finger = self._puck - way * 0.45 * np.exp(2j * side)

    def observe(self, keys: Collection[str], side: int) -> View:
        arrows = self._puck - self._finger, self._goal - self._puck
        state = np.array([part for each in arrows for part in (each.real, each.imag)], np.float32)
        view: View = {"prompt": "push the puck onto the goal", _STATE: state}
        return view | ({_IMAGE: self._drawn(side)} if _IMAGE in keys else {})

    def step(self, command: np.ndarray) -> Step:
        if command.shape != (2,):
            raise UserError(f"push takes commands of 2 numbers, not {command.size}.")
        self._finger += SPEED * complex(*command.clip(-1, 1))
        if 0 < abs(gap := self._puck - self._finger) < _TOUCH:
            self._puck = self._finger + gap / abs(gap) * _TOUCH
        if abs(self._goal - self._puck) < GOAL:
            return Step(1.0, success=True, ended=True)
        return Step(ended=max(abs(self._puck.real), abs(self._puck.imag)) > 1)

    def demonstrate(self) -> np.ndarray:
        """Go round the puck to its far side from the goal, and push."""
        behind = (self._puck - self._goal) / abs(self._puck - self._goal)
        off = float(np.angle((self._finger - self._puck) / behind))
        radius = _TOUCH + float(np.interp(abs(off), (0.15, 0.5), (-0.06, 0.06)))
        angle = math.copysign(max(abs(off) - 0.5, 0), off)
        move = (self._puck + radius * behind * np.exp(1j * angle) - self._finger) / SPEED
        move /= max(abs(move), 1)
        return np.array([move.real, move.imag], np.float32)

    def _drawn(self, side: int) -> np.ndarray:
        axis = np.linspace(-1, 1, side)
        places, picture = axis + 1j * axis[::-1, None], np.full((side, side, 3), 235, np.uint8)
        picture[abs(places - self._goal) < GOAL + PUCK] = 160, 215, 160
        picture[abs(places - self._puck) < PUCK] = 215, 70, 50
        picture[abs(places - self._finger) < FINGER] = 40, 80, 190
        return picture
