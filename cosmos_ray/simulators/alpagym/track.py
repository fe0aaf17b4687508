"""Poses in time. The car's own frame has x ahead, y to the left and z up, in metres."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.spatial.transform import Rotation

from cosmos_ray.errors import UserError

_STILL = 0.02  # a shorter move between two waypoints tells no heading


@dataclass(frozen=True)
class Track:
    times: np.ndarray  # rising microseconds
    places: np.ndarray  # [T, 3]
    turns: Any  # T rotations

    @classmethod
    def of(cls, poses: Iterable[Any]) -> Self:
        """From the protocol's poses, in any order. Of two at one time, the later one counts."""
        timed = dict(sorted({each.timestamp_us: each.pose for each in poses}.items()))
        parts = ((pose.vec, pose.quat) for pose in timed.values())
        rows = np.array([(v.x, v.y, v.z, q.x, q.y, q.z, q.w) for v, q in parts])
        if not (len(rows) and np.isfinite(rows).all()):
            raise ValueError("the runtime sent no poses, or some that are not finite")
        return cls(np.array([*timed], np.int64), rows[:, :3], Rotation.from_quat(rows[:, 3:]))

    def as_poses(self) -> list[dict[str, Any]]:
        places, quats = self.places.tolist(), self.turns.as_quat().tolist()
        return [
            {"timestamp_us": time, "pose": {"vec": _named(place), "quat": _named(quat)}}
            for time, place, quat in zip(self.times.tolist(), places, quats, strict=True)
        ]

    def at(self, times: Any) -> "Track":
        """Interpolated. Beyond an end, the pose is that end's."""
        row = np.interp(times, self.times, np.arange(len(self.times)))
        low, high, share = row.astype(int), np.ceil(row).astype(int), row[:, None] % 1
        places = self.places[low] * (1 - share) + self.places[high] * share
        rest = (self.turns[low].inv() * self.turns[high]).as_rotvec()
        turns = self.turns[low] * Rotation.from_rotvec(rest * share)
        return Track(np.asarray(times), places, turns)

    def seen_from(self, car: "Track") -> "Track":
        """In the frame of a single pose."""
        back = car.turns[0].inv()
        return Track(self.times, back.apply(self.places - car.places), back * self.turns)

    def placed_at(self, car: "Track") -> "Track":
        """Out of the frame of a single pose."""
        turn = car.turns[0]
        return Track(self.times, turn.apply(self.places) + car.places, turn * self.turns)


def planned(command: np.ndarray, now_us: int, fps: int) -> Track:
    """The car's present pose and a command's waypoints, in the car's frame."""
    command = np.asarray(command)
    if command.ndim != 2 or not len(command) or command.shape[1] not in (2, 3, 12):
        raise UserError(
            "alpagym takes a trajectory [T, D] of xy (D = 2), xyz (3), or xyz and a rotation "
            f"matrix (12), not {list(command.shape)}."
        )
    if command.dtype.kind not in "iuf" or not (abs(command) < 1e6).all():
        raise UserError("alpagym: the policy's trajectory is not finite, or over 1000 km long.")
    places = np.zeros((len(command) + 1, 3))
    places[1:, : command.shape[1]] = command[:, :3]
    if command.shape[1] == 12:
        matrices = np.vstack([np.eye(3)[None], command[:, 3:].reshape(-1, 3, 3)])
        if (np.linalg.det(matrices) <= 0).any():
            raise UserError("alpagym: the last 9 numbers of a waypoint must be a rotation matrix.")
        turns = Rotation.from_matrix(matrices)
    else:
        turns = Rotation.from_rotvec(np.outer(_headings(places), (0, 0, 1)))
    return Track(now_us + np.arange(len(places)) * 10**6 // fps, places, turns)


def _headings(places: np.ndarray) -> list[float]:
    """Along the path. A car that backs up does not turn round."""
    headings = [0.0]
    for move in np.diff(places[:, 0] + 1j * places[:, 1]):
        turn = (np.angle(move) - headings[-1] + np.pi / 2) % np.pi - np.pi / 2
        headings.append(headings[-1] + turn * (abs(move) > _STILL))
    return headings


def _named(numbers: list[float]) -> dict[str, float]:
    return dict(zip("xyzw", numbers, strict=False))
