"""The torques of robosuite's OSC_POSE controller, to the last bit, for a fraction of its work."""

from typing import Any

import mujoco
import numpy as np
from robosuite.utils.control_utils import nullspace_torques, opspace_matrices, orientation_error


class Arm:
    """Follows the goal that the robot's own controller holds. Every reset makes a new one."""

    def __init__(self, robot: Any, model: Any, data: Any) -> None:
        self._robot, self._model, self._data = robot, model, data
        self._osc = robot.controller
        self._positions = _span(self._osc.qpos_index)
        self._speeds = _span(self._osc.qvel_index)
        self._motors = _span([model.actuator(name).id for name in robot.robot_model.actuators])
        self._fingers = _span([model.actuator(name).id for name in robot.gripper.actuators])
        self._low, self._high = robot.torque_limits
        low, high = model.actuator_ctrlrange[self._fingers].T
        self._middle, self._reach = 0.5 * (high + low), 0.5 * (high - low)
        self._jacobian = np.zeros((6, model.nv))
        self._mass = np.zeros((model.nv, model.nv))
        self._is_new = True

    def aim(self, command: np.ndarray) -> None:
        """The first substep of a command, after `mj_step1`."""
        robot, osc, data = self._robot, self._osc, self._data
        self._closing = np.array([-1.0, 1.0]) * robot.gripper.speed * np.sign(command[6:])
        if self._is_new:  # LIBERO's controller still sees the pose from before set_init_state
            robot.control(command, policy_step=True)
            self._is_new = False
            return
        osc.ee_pos = data.site_xpos[robot.eef_site_id].copy()
        osc.ee_ori_mat = data.site_xmat[robot.eef_site_id].reshape(3, 3).copy()
        osc.new_update = False
        osc.set_goal(command[:6])
        self.follow()

    def follow(self) -> None:
        """Any later substep."""
        data, osc, speeds, site = self._data, self._osc, self._speeds, self._robot.eef_site_id
        linear, angular = self._jacobian[:3], self._jacobian[3:]
        mujoco.mj_jacSite(self._model, data, linear, angular, site)
        mujoco.mj_fullM(self._model, self._mass, data.qM)
        # BLAS sums in an order that follows the layout, so these keep robosuite's.
        mass = np.asfortranarray(self._mass[speeds, speeds])
        full = np.asfortranarray(self._jacobian[:, speeds])
        _, inertia, moment, nullspace = opspace_matrices(
            mass, full, np.asfortranarray(full[:3]), np.asfortranarray(full[3:])
        )
        turn = orientation_error(osc.goal_ori, data.site_xmat[site].reshape(3, 3))
        shift = osc.goal_pos - data.site_xpos[site]
        force = shift * osc.kp[:3] - linear.dot(data.qvel) * osc.kd[:3]
        torque = turn * osc.kp[3:] - angular.dot(data.qvel) * osc.kd[3:]
        wrench = np.concatenate([inertia.dot(force), moment.dot(torque)])
        torques = full.T.dot(wrench) + data.qfrc_bias[speeds]
        torques += nullspace_torques(
            mass, nullspace, osc.initial_joint, data.qpos[self._positions], data.qvel[speeds]
        )
        data.ctrl[self._motors] = np.minimum(np.maximum(torques, self._low), self._high)
        gripper = self._robot.gripper
        gripper.current_action = (gripper.current_action + self._closing).clip(-1.0, 1.0)
        data.ctrl[self._fingers] = self._middle + self._reach * gripper.current_action


def _span(indices: list[int]) -> slice:
    assert list(indices) == list(range(indices[0], indices[-1] + 1))
    return slice(indices[0], indices[-1] + 1)
