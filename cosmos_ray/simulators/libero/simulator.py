"""LIBERO as a `Simulator`, with the keys and conventions of openpi's example."""

import gc
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.simulator import Case, Step, View
from cosmos_ray.simulators.libero import loading
from cosmos_ray.simulators.libero.assets import find_assets
from cosmos_ray.simulators.libero.tasks import tasks_of

if TYPE_CHECKING:
    from cosmos_ray.simulators.libero.cameras import Cameras
    from cosmos_ray.simulators.libero.scene import Scene
    from cosmos_ray.simulators.libero.script import Script

CAMERAS = {"observation/image": "agentview", "observation/wrist_image": "robot0_eye_in_hand"}
STATE = "observation/state"  # the hand's position and axis-angle, and the two fingers' positions
OBJECTS = "observation/objects"  # each movable object's position and quaternion (xyzw)


class Libero:
    cameras: tuple[str, ...] = tuple(CAMERAS)
    sensors: tuple[str, ...] = (STATE,)
    fps = 20

    def __init__(self, suite: str, assets: str | None = None, reflections: bool = True) -> None:
        """Without `reflections` a camera draws up to twice as fast, but not LIBERO's pixels."""
        self._reflections = reflections
        self._suite, self._tasks = suite, tasks_of(suite)
        self._assets = find_assets(assets)
        self._backend = loading.load()
        self._task = -1
        self._scene: Scene | None = None
        self._cameras: Cameras | None = None
        self._script: Script | None = None

    def reset(self, case: Case) -> None:
        from cosmos_ray.simulators.libero.scene import Scene

        if not 0 <= case.task < len(self._tasks):
            raise UserError(
                f"{self._suite} has no task {case.task}: choose from 0 to {len(self._tasks) - 1}."
            )
        task = self._tasks[case.task]
        if not 0 <= case.start < (starts := len(task.starts())):
            raise UserError(
                f"{self._suite} has no start {case.start}: choose from 0 to {starts - 1}."
            )
        if case.task != self._task:
            self.close()
            loading.use_assets(self._assets)
            self._scene, self._task = Scene(task), case.task
        self._playing.reset(case.start)

    def observe(self, keys: Collection[str], side: int) -> View:
        from cosmos_ray.simulators.libero.cameras import Cameras

        scene = self._playing
        view: View = {"prompt": scene.task.language, STATE: scene.sample.state.astype(np.float32)}
        if OBJECTS in keys:
            view[OBJECTS] = scene.sample.objects.astype(np.float32)
        for key, camera in CAMERAS.items():
            if key in keys:
                self._cameras = self._cameras or Cameras(
                    scene.model, self._backend, self._reflections
                )
                view[key] = self._cameras.draw(scene.sample, camera, side)
        return view

    def step(self, command: np.ndarray) -> Step:
        command = np.asarray(command, dtype=np.float64)
        if command.shape != (7,):
            raise UserError(
                "LIBERO takes commands of 7 numbers (3 to move, 3 to turn, 1 for the gripper), "
                f"but this one has the shape {list(command.shape)}. Use a policy for this robot."
            )
        if not np.isfinite(command).all():
            raise UserError(f"The command {command.tolist()} is not finite. Check the policy.")
        success = self._playing.step(command)
        return Step(reward=float(success), success=success, ended=success)

    def demonstrate(self) -> np.ndarray:
        from cosmos_ray.simulators.libero.script import Script

        self._script = self._script or Script(self._playing, self._suite, self._task)
        return self._script.command()

    def close(self) -> None:
        if self._cameras:
            self._cameras.close()
        if self._scene:
            self._scene = self._cameras = self._script = None
            self._task = -1
            gc.collect()  # a scene holds hundreds of megabytes in cycles

    @property
    def _playing(self) -> "Scene":
        assert self._scene, "reset() comes first"
        return self._scene
