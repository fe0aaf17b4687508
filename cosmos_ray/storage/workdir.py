"""The copy of `--working-dir` that Ray unpacks for a job, on each node and for a while."""

import os
import re

from cosmos_ray.errors import UserError

_UNPACKED = re.compile(r".*/runtime_resources/working_dir_files/[^/]+(?=/|$)")


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def root() -> str | None:
    """This process's copy, in which Ray started it."""
    found = _UNPACKED.match(os.getcwd())
    return found[0] if found else None


def on_this_node(path: str) -> str:
    """Nodes may keep their copies in different places."""
    theirs = _UNPACKED.match(path)
    return own + path[theirs.end() :] if theirs and (own := root()) else path


def refuse_as_output(path: object, key: str) -> None:
    if _UNPACKED.match(str(path)):
        raise UserError(
            f"{key}: {path} is in Ray's temporary copy of the working directory, which goes when "
            f"the job ends. Set {key} to an s3:// URL, or to an absolute path that all nodes share."
        )
