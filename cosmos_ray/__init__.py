"""Train and post-train models on Ray."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.version import __version__

if TYPE_CHECKING:
    from cosmos_ray.controller.loop import RunResult

__all__ = ["RunError", "UserError", "__version__", "train", "train_func"]

# Read when their libraries are imported. Hub kernels would be fetched mid-run, and fail offline.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")


def train(recipe: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunResult:
    """Run a recipe (a shipped name or a file) with `key=value` overrides."""
    from cosmos_ray.controller import stages
    from cosmos_ray.progress import Console

    with Console() as console:
        return stages.run_on_ray(stages.load(os.fspath(recipe), overrides), console)


def train_func(config: Mapping[str, Any]) -> None:
    """For Ray Train's `TorchTrainer`. `config` has a "recipe", and perhaps its "overrides"."""
    from cosmos_ray.controller.ray_train import train_in_worker

    train_in_worker(config)
