"""A suite's tasks, read from LIBERO's files. Its own `benchmark` module would import torch."""

import importlib.util
import pickle
import re
import runpy
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cosmos_ray import extras
from cosmos_ray.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Task:
    language: str
    problem: Path  # the scene and the goal, in BDDL
    states: Path

    def starts(self) -> np.ndarray:
        """[N, 1 + nq + nv]: the time, positions and velocities of each initial state."""
        with zipfile.ZipFile(self.states) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                return _ArrayUnpickler(file).load()


def tasks_of(suite: str) -> list[Task]:
    root = _package()
    names = runpy.run_path(str(root / "benchmark/libero_suite_task_map.py"))["libero_task_map"]
    if not isinstance(suite, str) or suite not in names:
        raise UserError(
            f"simulator.args.suite: LIBERO has no suite {suite!r:.80}."
            f"{did_you_mean(str(suite), names)} Name one of {', '.join(names)}."
        )
    return [
        Task(
            # Policies are trained on the file's name, which the text inside it may differ from.
            re.sub(r"^[A-Z_]+SCENE\d+_", "", name).replace("_", " "),
            root / "bddl_files" / suite / f"{name}.bddl",
            root / "init_files" / suite / f"{name}.pruned_init",
        )
        for name in names[suite]
    ]


def _package() -> Path:
    spec = importlib.util.find_spec("libero")
    for folder in (spec and spec.submodule_search_locations) or ():
        if Path(folder, "libero", "init_files").is_dir():
            return Path(folder, "libero")
    raise UserError(extras.missing("libero", "LIBERO"))


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "_reconstruct":  # NumPy 2 moved it, and warns of the old place
            return np.empty(0).__reduce__()[0]
        if f"{module}.{name}" in ("numpy.ndarray", "numpy.dtype", "_codecs.encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is no part of an array")
