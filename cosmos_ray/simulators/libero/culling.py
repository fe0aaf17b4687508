"""Which meshes can show in a picture.

On a CPU the time goes into triangles, not pixels. MuJoCo draws every mesh, in view or not, and
draws them all again if one shiny box, such as the stove's base, mirrors the scene.
"""

import itertools
from typing import Any

import mujoco
import numpy as np

REFLECTION = mujoco.mjtRndFlag.mjRND_REFLECTION
_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_MESH, _BOX, _PLANE = (
    int(getattr(mujoco.mjtGeom, f"mjGEOM_{name}")) for name in ("MESH", "BOX", "PLANE")
)
_Window = tuple[float, float, float, float]  # left, bottom, right and top, in pixels


def cull(model: Any, data: Any, scene: Any, camera: int, side: int) -> None:
    """Take from the scene what no pixel depends on."""
    if model.light_castshadow.any():  # what is out of view may cast a shadow into it
        return
    geoms = scene.geoms[: scene.ngeom]
    meshes = [geom for geom in geoms if geom.type == _MESH]
    ids = [geom.objid for geom in meshes]
    middle, reach = model.geom_aabb[ids, None, :3], model.geom_aabb[ids, None, 3:]
    axes = data.geom_xmat[ids].reshape(-1, 3, 3).transpose(0, 2, 1)
    boxes = (middle + reach * _CORNERS) @ axes + data.geom_xpos[ids, None]
    lens = _Lens(model, data, camera, side)
    seen = lens.sees(boxes, lens.whole)
    if scene.flags[REFLECTION] and (mirror := next(filter(_is_mirror, geoms), None)):
        if mirror.type == _PLANE:  # which may have no edges
            return
        if window := lens.around(mirror.size * _CORNERS @ mirror.mat.T + mirror.pos):
            normal = mirror.mat[:, 2]
            heights = (boxes - mirror.pos) @ normal - mirror.size[2]
            seen |= lens.sees(boxes - 2 * heights[..., None] * normal, window)
        else:
            scene.flags[REFLECTION] = False
    for geom in itertools.compress(meshes, ~seen):
        geom.type = mujoco.mjtGeom.mjGEOM_NONE


def _is_mirror(geom: Any) -> bool:
    """MuJoCo lets only the first of these reflect, in its upper face."""
    return geom.reflectance > 0 and geom.type in (_BOX, _PLANE) and geom.rgba[3] >= 0.995


class _Lens:
    """Boxes are given by their corners, [..., 8, 3]. It errs on the side of seeing them."""

    def __init__(self, model: Any, data: Any, camera: int, side: int) -> None:
        self.whole, self._place = (0, 0, side, side), data.cam_xpos[camera]
        half = side / 2
        focal = half / np.tan(np.radians(model.cam_fovy[camera]) / 2)
        to_pixels = np.array([[focal, 0, 0], [0, focal, 0], [-half, -half, -1]])
        self._projection = data.cam_xmat[camera].reshape(3, 3) @ to_pixels

    def sees(self, boxes: np.ndarray, window: _Window) -> np.ndarray:
        left, bottom, right, top = window
        edges = np.array([[1, 0, -1, 0], [0, 1, 0, -1], [1 - left, 1 - bottom, right + 1, top + 1]])
        return ((boxes - self._place) @ self._projection @ edges > 0).any(axis=-2).all(axis=-1)

    def around(self, box: np.ndarray) -> _Window | None:
        if not self.sees(box, self.whole):
            return None
        points = (box - self._place) @ self._projection
        if points[:, 2].min() < 1e-3:  # a corner is behind the camera
            return self.whole
        pixels = points[:, :2] / points[:, 2:]
        (left, bottom), (right, top) = pixels.min(axis=0), pixels.max(axis=0)
        return left, bottom, right, top
