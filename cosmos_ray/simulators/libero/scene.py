"""One task's physics. It passes through the same states as a new `OffScreenRenderEnv`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import mujoco
import numpy as np
from libero.libero.envs.env_wrapper import ControlEnv
from robosuite.utils.errors import RandomizationError
from robosuite.utils.observables import Observable, sensor

from cosmos_ray.simulators.libero.arm import Arm
from cosmos_ray.simulators.libero.tasks import Task

SETTLING_STEPS = 10
_REST = np.array([0.0, 0, 0, 0, 0, 0, -1])
_PLACEMENTS = 20
_UNSTABLE = ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL")


@dataclass(frozen=True)
class Sample:
    """What the sensors saw. robosuite reads them before a command's last substep, not after."""

    state: np.ndarray
    objects: np.ndarray
    qpos: np.ndarray  # from which the poses of that moment follow
    site_rgba: np.ndarray  # a stove's flame is a site


class Scene:
    sample: Sample

    def __init__(self, task: Task) -> None:
        self.task, self._starts = task, task.starts()
        with _seeded(0):
            self.env = ControlEnv(
                str(task.problem),
                use_camera_obs=False,
                has_offscreen_renderer=False,
                hard_reset=False,
            ).env
        env = self.env
        self.model, self.data = env.sim.model._model, env.sim.data._data
        self.robot = env.robots[0]
        # A hard reset adds these again, and their draws decide where the fixtures stand.
        env.object_property_initializers *= 2
        for name in env.observation_names:
            env.modify_observable(name, "enabled", False)
        self.model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)  # of force: unused
        self._hand = self.model.body(self.robot.robot_model.eef_name).id
        self._fingers = [self.model.joint(name).qposadr[0] for name in self.robot.gripper.joints]
        self._objects = [env.obj_body_id[name] for name in env.objects_dict]
        self._substeps = int(env.control_timestep / env.model_timestep)
        self._site_rgba = self.model.site_rgba.copy()
        self._unstable = [int(getattr(mujoco.mjtWarning, f"mjWARN_{name}")) for name in _UNSTABLE]
        self._qpos = self.data.qpos.copy()

    def reset(self, start: int) -> None:
        env = self.env
        self.model.site_rgba[:] = self._site_rgba
        self.robot.gripper.current_action = np.zeros(self.robot.gripper.dof)
        self._place(seed=start)
        env.sim.set_state_from_flattened(self._starts[start])
        env.sim.forward()
        env._post_process()
        self._arm = Arm(self.robot, self.model, self.data)
        self._clock = Observable("sample", self._sense, sampling_rate=env.control_freq)
        for _ in range(2):  # LIBERO's reset and set_init_state each advance it
            self._clock.update(env.model_timestep, {}, force=True)
        for _ in range(SETTLING_STEPS):
            self.step(_REST)

    def step(self, command: np.ndarray) -> bool:
        """Whether the goal holds afterwards."""
        model, data = self.model, self.data
        for substep in range(self._substeps):
            # robosuite runs all of mj_forward three times here, to the same effect.
            mujoco.mj_step1(model, data)
            if substep:
                self._arm.follow()
            else:
                self._arm.aim(command)
            self._qpos[:] = data.qpos
            mujoco.mj_step2(model, data)
            self._clock.update(self.env.model_timestep, {})
        if data.warning.number[self._unstable].any():
            raise FloatingPointError(f"MuJoCo became unstable in: {self.task.language}")
        self.env._post_process()
        return bool(self.env._check_success())

    def _place(self, seed: int) -> None:
        """Initial states leave out the fixtures, which a reset puts down at random."""
        with _seeded(seed):
            for _ in range(_PLACEMENTS):
                with suppress(RandomizationError):
                    self.env.reset()
                    return
        raise RuntimeError(f"LIBERO found no room for the objects in: {self.task.language}")

    @sensor(modality="sample")
    def _sense(self, cache: dict) -> float:
        data = self.data
        hand = data.site_xpos[self.robot.eef_site_id]
        state = np.concatenate(
            [hand, _axis_angle(data.xquat[self._hand]), data.qpos[self._fingers]]
        )
        poses = np.hstack([data.xpos[self._objects], data.xquat[self._objects][:, [1, 2, 3, 0]]])
        self.sample = Sample(state, poses.ravel(), self._qpos.copy(), self.model.site_rgba.copy())
        return 0.0


def _axis_angle(wxyz: np.ndarray) -> np.ndarray:
    """With an angle of up to 2 pi: the hand points down, near pi, where it must not jump."""
    w = min(max(wxyz[0], -1.0), 1.0)
    sine = math.sqrt(1.0 - w * w)
    return wxyz[1:] * 2.0 * math.acos(w) / sine if sine else np.zeros(3)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """LIBERO draws from NumPy's global generator."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)
