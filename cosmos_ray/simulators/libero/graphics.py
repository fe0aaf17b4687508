"""The choice of an OpenGL library, which a process makes once, before it imports MuJoCo."""

import ctypes
import os
import sys
from pathlib import Path

from cosmos_ray.errors import UserError

_CARD = "/dev/nvidiactl"
_LIBRARIES = {  # any one of the files, and what provides them
    "egl": (("libEGL.so.1",), "libegl1 libopengl0"),
    "osmesa": (("libOSMesa.so.8", "libOSMesa.so.6", "libOSMesa.so"), "libosmesa6"),
}


def backend() -> str:
    """What MUJOCO_GL says; else EGL where NVIDIA's driver can draw, else OSMesa."""
    if named := os.environ.get("MUJOCO_GL", "").strip().lower():
        if sys.platform == "linux" and named not in _LIBRARIES:
            raise UserError(f"MUJOCO_GL is {named!r:.40}: set it to egl or osmesa, or unset it.")
        return named
    if sys.platform == "darwin":
        return "cgl"
    if (named := os.environ.get("PYOPENGL_PLATFORM", "").lower()) in _LIBRARIES:
        return named
    card = Path(_CARD).exists() and _loads("libEGL_nvidia.so.0")
    return "egl" if card and is_installed("egl") else "osmesa"


def is_installed(name: str) -> bool:
    return name not in _LIBRARIES or any(map(_loads, _LIBRARIES[name][0]))


def require(name: str) -> None:
    if not is_installed(name):
        files, packages = _LIBRARIES[name]
        raise UserError(
            f"LIBERO's cameras need {files[0]} (MUJOCO_GL={name}): run apt-get install {packages}."
        )


def _loads(file: str) -> bool:
    try:
        ctypes.CDLL(file)
    except OSError:
        return False
    return True
