"""A scripted controller that moves one object onto or into another, from their true poses.

It keeps no memory: a command follows from the present state, so a policy can learn it, and it
can take over in the middle of an episode.
"""

from dataclasses import dataclass

import numpy as np

from cosmos_ray.errors import UserError
from cosmos_ray.simulators.libero.scene import Scene

OPEN, CLOSE = -1.0, 1.0
_GAIN = 20.0  # a command of 1 asks for 5 cm


@dataclass(frozen=True)
class Grasp:
    offset: tuple[float, float, float]  # from the object to the hand, in metres
    yaw: float = 0.0  # of the hand, whose fingers close along y at 0
    hover: float = 0.10  # how far above the grasp the hand comes in
    carry: float = 0.10  # how far above its destination the object travels


def _rim(side: int = -1, degrees: float = 0, carry: float = 0.10) -> Grasp:
    """A bowl's rim, on the side of positive or negative y, with the hand turned about the bowl."""
    yaw, radius = np.radians(degrees), side * 0.045
    return Grasp((-radius * np.sin(yaw), radius * np.cos(yaw), 0.025), yaw, carry=carry)


def _body(height: float, degrees: float = 0) -> Grasp:
    """A tin, a box or a bottle, carried over the others and the basket's edge."""
    return Grasp((0.0, 0.0, height), np.radians(degrees), hover=0.12, carry=0.24)


_TIN, _PACKET, _BOTTLE = _body(0.015), _body(0.0), _body(0.035)
_GRASPS = {  # by task; the sides and angles keep the hand off the neighbours
    "libero_spatial": {
        **dict.fromkeys((0, 2, 7, 8), _rim()),
        1: _rim(-1, 45),
        3: _rim(-1, -45),
        4: _rim(1, 90, carry=0.26),
        5: _rim(-1, -45),
        6: _rim(1),
        9: _rim(1, 45, carry=0.28),
    },
    "libero_object": {
        **dict.fromkeys((0, 5), _TIN),
        **dict.fromkeys((6, 8), _PACKET),
        **dict.fromkeys((2, 4, 7, 9), _BOTTLE),
        1: _body(0.0, -25),
        3: _body(0.02),
    },
}


class Script:
    def __init__(self, scene: Scene, suite: str, task: int) -> None:
        if task not in _GRASPS.get(suite, {}):
            raise UserError(
                f"There is no scripted controller for task {task} of {suite}, only for "
                f"{' and '.join(_GRASPS)}."
            )
        self._scene, self._grasp = scene, _GRASPS[suite][task]
        env, model = scene.env, scene.model
        ((_, thing, place),) = env.parsed_problem["goal_state"]
        self._thing = env.obj_body_id[thing]
        self._place = env.obj_body_id[place.removesuffix("_contain_region")]
        self._shapes = [model.geom(name).id for name in env.objects_dict[thing].contact_geoms]
        self._fingers = [
            [model.geom(name).id for name in scene.robot.gripper.important_geoms[finger]]
            for finger in ("left_finger", "right_finger")
        ]

    def command(self) -> np.ndarray:
        data, grasp = self._scene.data, self._grasp
        site = self._scene.robot.eef_site_id
        hand, thing = data.site_xpos[site], data.xpos[self._thing]
        turn = _turn(data.site_xmat[site].reshape(3, 3), grasp.yaw)
        if self._is_held():
            move, grip = _carry(data.xpos[self._place] - thing, grasp), CLOSE
        else:
            move, grip = _reach(thing + grasp.offset - hand, grasp)
        move = _GAIN * move
        move[:2] /= max(1.0, np.abs(move[:2]).max())
        return np.clip([*move, *turn, grip], -1, 1).astype(np.float32)

    def _is_held(self) -> bool:
        pairs = self._scene.data.contact.geom
        touching = pairs[np.isin(pairs, self._shapes).any(axis=1)]
        return all(np.isin(touching, finger).any() for finger in self._fingers)


def _reach(gap: np.ndarray, grasp: Grasp) -> tuple[np.ndarray, float]:
    """Down a funnel, so that the fingers are around the object before they are level with it."""
    aside = float(np.hypot(*gap[:2]))
    move = gap + np.array([0, 0, np.clip(4 * (aside - 0.008), 0, grasp.hover)])
    move[:2] *= _once_risen(move[2])
    return move, CLOSE if aside < 0.02 and abs(gap[2]) < 0.015 else OPEN


def _carry(gap: np.ndarray, grasp: Grasp) -> np.ndarray:
    aside = float(np.hypot(*gap[:2]))
    move = gap + np.array([0, 0, np.clip(4 * (aside - 0.015), 0, grasp.carry)])
    move[:2] = move[:2] / max(1.0, _GAIN * aside) * _once_risen(move[2])
    return move


def _once_risen(rise: float) -> float:
    """The share of its sideways speed that a hand gets while it is too low."""
    return float(np.clip(1.5 - rise / 0.04, 0, 1))


def _turn(hand: np.ndarray, yaw: float) -> np.ndarray:
    cos, sin = np.cos(yaw), np.sin(yaw)
    down = np.array([[-sin, cos, 0], [cos, sin, 0], [0, 0, -1]])
    return 0.5 * np.cross(hand.T, down.T).sum(axis=0)
