"""Import LIBERO so that it asks nothing, prints nothing and leaves the user's home alone."""

import functools
import importlib
import io
import os
import stat
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from cosmos_ray import extras
from cosmos_ray.errors import UserError
from cosmos_ray.processes import environment
from cosmos_ray.simulators.libero import graphics


@functools.cache
def load() -> str:
    """Returns the name of the OpenGL backend, whose library may be missing."""
    backend, scratch = graphics.backend(), _scratch()
    for name, value in {
        "LP_NUM_THREADS": "0",  # OSMesa draws in the caller's thread, as a simulator has one core
        "MESA_SHADER_CACHE_DIR": scratch,
        "__GL_SHADER_DISK_CACHE_PATH": scratch,
        "NUMBA_CACHE_DIR": scratch,  # else robosuite's compiled code goes into its package
    }.items():
        os.environ.setdefault(name, value)
    # Without this module robosuite warns, and opens a log in /tmp that another user may own.
    sys.modules.setdefault("robosuite.macros_private", ModuleType("macros_private"))
    variables = {
        "MPLCONFIGDIR": os.environ.get("MPLCONFIGDIR", scratch),
        # robosuite imports its backend at once. Under "glx" that needs no library.
        "MUJOCO_GL": backend if graphics.is_installed(backend) else "glx",
        "OPENBLAS_NUM_THREADS": "1",
    }
    with (
        tempfile.TemporaryDirectory() as config,
        environment(variables | {"LIBERO_CONFIG_PATH": config}),
        warnings.catch_warnings(action="ignore", category=SyntaxWarning),  # robosuite's logo
        redirect_stdout(io.StringIO()),  # LIBERO asks its question only on a terminal
    ):
        try:
            importlib.import_module("libero.libero.envs")
        except ImportError as error:
            raise UserError(
                f"Importing LIBERO failed: {error}. Run `{extras.install_command('libero')}`; if a "
                "library of OpenCV's is missing, run `apt-get install libgl1 libglib2.0-0`."
            ) from error
    # An instability raises, so MuJoCo need not write MUJOCO_LOG.TXT in the working directory.
    sys.modules["mujoco"].set_mju_user_warning(lambda message: None)
    return backend


def use_assets(folder: Path) -> None:
    """LIBERO has no setting for this, and would download them into the user's home."""
    vars(sys.modules["libero.libero"])["_assets_path_cache"] = str(folder)


def _scratch() -> str:
    """A folder for caches that outlives the process. Numba runs what it finds there."""
    folder = Path(tempfile.gettempdir(), f"cosmos-ray-libero-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
        return str(folder)
    return tempfile.mkdtemp(prefix="cosmos-ray-libero-")
