"""From a robot's numbers to a model's and back. Training goes one way, and serving the other.

Every array is [T, D]. In the model's space a pose is xyz and two columns of its rotation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError

_GRIPPERS = {"same": (0, 1), "inverted": (1, -1), "signed": (1, -2)}  # command = a + b g


def normalised(numbers: np.ndarray, rules: Conventions) -> np.ndarray:
    return _scaled(numbers, rules.action_offset, rules.action_scale)


def normalised_state(state: np.ndarray, rules: Conventions) -> np.ndarray:
    if not rules.state_dim:
        return normalised(state, rules)
    return _scaled(state, rules.state_offset, rules.state_scale)


def denormalised(actions: np.ndarray, rules: Conventions) -> np.ndarray:
    if not rules.action_scale:
        return actions
    return (actions * rules.action_scale + rules.action_offset).astype(np.float32)


def from_state(state: np.ndarray, rules: Conventions) -> np.ndarray:
    if rules.state_dim:
        return state
    arm = state[:, :-1]
    if rules.action_space == "midtrain":
        arm = np.hstack([arm[:, :3], _columns(_orientations(state))])
    return _with_gripper(arm, state, rules)


def newest(state: np.ndarray, rules: Conventions) -> np.ndarray:
    """The rows that a policy sees. The oldest stands for those before it."""
    return state[np.arange(-rules.history_length, 0).clip(min=-len(state))] if len(state) else state


def from_commands(commands: np.ndarray, state: np.ndarray, rules: Conventions) -> np.ndarray:
    """`midtrain` takes only their gripper: its moves lead from each state to the next."""
    arm = commands[:, :-1]
    if rules.action_space == "axis_angle":
        arm = np.hstack([arm[:, :3], _columns(Rotation.from_rotvec(arm[:, 3:]))])
    elif rules.action_space == "midtrain":
        after = np.vstack([state[1:], state[-1:]])
        back = _orientations(state).inv()
        shifts = back.apply(after[:, :3] - state[:, :3])
        arm = np.hstack([shifts, _columns(back * _orientations(after))])
    return _with_gripper(arm, commands, rules)


def to_commands(actions: np.ndarray, state: np.ndarray, rules: Conventions) -> np.ndarray:
    """`midtrain` starts from the last row of `state`, which is in the model's space."""
    arm = actions[:, :-1]
    if rules.action_space == "axis_angle":
        arm = np.hstack([arm[:, :3], _rotations(arm[:, 3:]).as_rotvec()])
    elif rules.action_space == "midtrain":
        place, turn, poses = state[-1, :3], _rotations(state[-1:, 3:9])[0], []
        for shift, by in zip(arm[:, :3], _rotations(arm[:, 3:]), strict=True):
            place, turn = place + turn.apply(shift), turn * by
            poses.append([*place, *turn.as_quat()])
        arm = np.array(poses)
    offset, factor = _GRIPPERS[rules.gripper]
    return np.hstack([arm, offset + factor * actions[:, -1:]]).astype(np.float32)


def resting(actions: np.ndarray, count: int, rules: Conventions) -> np.ndarray:
    """Lengthened with an arm that stays where these have left it."""
    rest = actions[-1:].copy()
    if rules.action_space != "joint_pos":
        rest[0, :-1] = (0, 0, 0, 1, 0, 0, 0, 1, 0)
    return np.vstack([actions, rest.repeat(max(count - len(actions), 0), axis=0)])


def _scaled(numbers: np.ndarray, offset: Sequence[float], scale: Sequence[float]) -> np.ndarray:
    if scale:
        numbers = (numbers - offset) / np.where(np.equal(scale, 0), 1, scale)
    return numbers.astype(np.float32)


def _with_gripper(arm: np.ndarray, told: np.ndarray, rules: Conventions) -> np.ndarray:
    offset, factor = _GRIPPERS[rules.gripper]
    return np.hstack([arm, (told[:, -1:] - offset) / factor])


def _orientations(state: np.ndarray) -> Any:
    if not np.linalg.norm(state[:, 3:7], axis=1).all():
        raise UserError("The state's quaternion is zero.")
    return Rotation.from_quat(state[:, 3:7])


def _columns(rotations: Any) -> np.ndarray:
    matrices = rotations.as_matrix()
    return np.hstack([matrices[:, :, 0], matrices[:, :, 1]])


def _rotations(columns: np.ndarray) -> Any:
    """The nearest to each pair of columns, which a model never gives quite orthonormal."""
    pair = columns.astype(np.float64).reshape(-1, 2, 3).transpose(0, 2, 1)
    left, _, right = np.linalg.svd(pair, full_matrices=False)
    first, second = (left @ right).transpose(2, 0, 1)
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], axis=2))
