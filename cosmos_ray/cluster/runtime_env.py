"""Checks of a `runtime_env`, about which Ray itself would stay silent or hang."""

import os
import shlex
import subprocess
import sys
from typing import Any

from cosmos_ray.errors import UserError, did_you_mean

_START_S = 600  # `uv run` may have to install first


def check_runtime_env(values: dict[str, Any], key: str) -> None:
    if not values:
        return
    from ray.runtime_env import RuntimeEnv

    known = RuntimeEnv.known_fields
    if (unknown := values.keys() - known) and "RAY_RUNTIME_ENV_PLUGINS" not in os.environ:
        raise UserError(f"{key}: Ray knows no {min(unknown)}.{did_you_mean(min(unknown), known)}")
    try:
        RuntimeEnv(**values)
    except (TypeError, ValueError) as error:
        raise UserError(f"{key}: {error}") from None


def import_failure(python: str, module: str) -> str:
    """Why that interpreter cannot be a worker of this cluster, or nothing. Runs on the node."""
    import ray

    wanted = sys.version_info[:2], ray.__version__
    code = f"import sys, ray, {module}; found = sys.version_info[:2], ray.__version__\n"
    code += f"found == {wanted} or sys.exit(f'its Python and Ray are {{found}}')"
    try:
        command = [*shlex.split(python), "-c", code]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_START_S)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"{error!s:.300}"
    return (done.stderr.strip() or "it failed").splitlines()[-1][:300] if done.returncode else ""
