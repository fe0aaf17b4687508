"""Pictures of a scene, drawn only on request."""

import atexit
import importlib
import weakref
from typing import Any

import mujoco
import numpy as np

from cosmos_ray.errors import UserError
from cosmos_ray.simulators.libero import graphics
from cosmos_ray.simulators.libero.culling import REFLECTION, cull
from cosmos_ray.simulators.libero.scene import Sample


class Cameras:
    def __init__(self, model: Any, backend: str, reflections: bool) -> None:
        self._model, self._data, self._reflections = model, mujoco.MjData(model), reflections
        self._canvas = _Canvas(model, backend)
        self.close = weakref.finalize(self, self._canvas.free)
        atexit.register(self.close)  # so that it runs before EGL's own handler
        self._culls = backend == "osmesa"  # a card draws faster than this would choose
        self._scene = mujoco.MjvScene(model, maxgeom=1000)
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # the shapes that collide
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

    def draw(self, sample: Sample, camera: str, side: int) -> np.ndarray:
        context, number = self._canvas.enter(side), self._model.camera(camera).id
        self._arrange(sample, number)
        self._scene.flags[REFLECTION] = self._reflections
        if self._culls:
            cull(self._model, self._data, self._scene, number, side)
        viewport, picture = mujoco.MjrRect(0, 0, side, side), np.empty((side, side, 3), np.uint8)
        mujoco.mjr_render(viewport, self._scene, context)
        mujoco.mjr_readPixels(picture, None, viewport, context)
        return np.ascontiguousarray(picture[::-1, ::-1])

    def _arrange(self, sample: Sample, camera: int) -> None:
        model, data = self._model, self._data
        data.qpos[:] = sample.qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_camlight(model, data)
        self._camera.fixedcamid = camera
        now = model.site_rgba.copy()
        model.site_rgba[:] = sample.site_rgba
        mujoco.mjv_updateScene(
            model, data, self._options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        model.site_rgba[:] = now


class _Canvas:
    """An OpenGL context, with a model's meshes and textures in it."""

    def __init__(self, model: Any, backend: str) -> None:
        self._gl = _open(backend)
        self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def enter(self, side: int) -> Any:
        self._gl.make_current()
        context = self._context
        if side > min(context.offWidth, context.offHeight):
            mujoco.mjr_resizeOffscreen(side, side, context)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        return context

    def free(self) -> None:
        # Buffers are freed in whichever context is current, which may be another simulator's.
        self._gl.make_current()
        self._context.free()
        del self._gl


def _open(backend: str) -> Any:
    """MuJoCo's own context. robosuite's fails where CUDA_VISIBLE_DEVICES is empty."""
    graphics.require(backend)
    try:
        return importlib.import_module(f"mujoco.{backend}").GLContext(1, 1)
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"LIBERO's cameras cannot start with MUJOCO_GL={backend}: {error} To draw on the CPU, "
            "run apt-get install libosmesa6 and set MUJOCO_GL=osmesa."
        ) from error
