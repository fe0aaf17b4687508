"""The process that the user started: plans a run, holds its folder, launches it and exports."""

import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cosmos_ray import extras
from cosmos_ray.cluster.group import LocalGroup
from cosmos_ray.config.regime import Regime
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.folder import check_folder, export_final, occupy
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.loop import Loop, RunResult, conclude
from cosmos_ray.controller.plan import Plan, layout_for, make_plan
from cosmos_ray.controller.reach import require_extras
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.controller.start import with_start
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.storage.lease import Lease
from cosmos_ray.storage.s3_client import patience

USUAL_GPU_GIB = 80
Launcher = Callable[[Plan, Progress], RunResult]


def run(
    recipe: Recipe, progress: Progress, launch: Launcher, held: Lease | None = None
) -> RunResult:
    """`held` is the lock of the whole run, if this is one of its stages."""
    _show_notes(recipe, progress)
    _require_wandb(recipe)
    with (
        patience(recipe.cluster.storage_timeout_s),
        _planned(recipe, progress, weights=True) as checked,
        occupy(checked, progress, held) as plan,
    ):
        _show_start(plan, progress)
        if plan.complete:
            last = plan.first_step == recipe.rl.max_steps
            remedy = "Raise rl.max_steps" if last else "Change rl.callbacks"
            progress.say(f"The run is complete. {remedy} to go on, or change job.name.")
            result = conclude(plan)
        else:
            result = launch(plan, progress)
        if result.finished:
            export_final(plan, result.step, progress)
        else:
            how = "" if recipe.rl.resume == "auto" else ", with rl.resume=auto,"
            progress.say(f"Stopped after step {result.step}. The same command{how} resumes it.")
    return result


def dry_run(
    recipe: Recipe,
    progress: Progress,
    config_only: bool,
    gpu_gib: float | None = None,
    regime: Regime | None = None,
) -> dict[str, Any]:
    """Without a cluster to ask, `cluster.device=auto` and the cards' size go by this machine.

    `regime` is what the model will have been taught by then.
    Returns the digests of the rows and weights that it has read, by key.
    """
    _show_notes(recipe, progress)
    device, gpu_gib = recipe.cluster.device, gpu_gib or _own_gpu_gib()
    if device == "auto":
        device = "cuda" if gpu_gib else "cpu"
    progress.say("\n".join([f"device: {device}", *layout_for(recipe, device).describe()]))
    if config_only:
        progress.say("The recipe is valid.")
        return {}
    from cosmos_ray.controller.memory_plan import MemoryPlan  # it imports the models

    with _planned(recipe, progress, weights=False) as plan:
        memory = MemoryPlan(plan, device, gpu_gib or USUAL_GPU_GIB, regime)
        progress.say("\n".join(memory.describe()))
        with _as_warning(progress):
            _require_wandb(recipe)
        with _as_warning(progress):
            require_extras(plan.recipe, device == "cuda")
        _show_start(plan, progress)
    progress.say("The recipe and its data are valid.")
    digests = {k: value for k, value in plan.identity.items() if k.endswith((".path", ".mixture"))}
    return digests | {"rl.validation.data.path": plan.data.validation_fingerprint}


def in_process(plan: Plan, progress: Progress, stop: threading.Event | None = None) -> RunResult:
    """One worker for each role, on this process's CPU, without Ray."""
    link = Link(progress, Restarts(plan.recipe.cluster.max_restarts), stop or threading.Event())
    return Loop(plan, "cpu", link).run(lambda _, worker_class: LocalGroup(worker_class))


@contextmanager
def _planned(recipe: Recipe, progress: Progress, weights: bool) -> Iterator[Plan]:
    with (
        tempfile.TemporaryDirectory(prefix="cosmos-ray-") as scratch,
        with_start(recipe, Path(scratch), progress, weights) as started,
    ):
        plan = make_plan(started, Path(scratch, "rows"), progress, weights)
        check_folder(plan, progress)
        progress.say(f"rows: {len(plan.data.training)}")
        if plan.data.validation:
            progress.say(f"validation: {len(plan.data.validation)} rows")
        yield plan


@contextmanager
def _as_warning(progress: Progress) -> Iterator[None]:
    """Of what this machine lacks, since a dry run may be meant for another."""
    try:
        yield
    except UserError as lacking:
        progress.say(f"warning: {lacking}")


def _require_wandb(recipe: Recipe) -> None:
    if recipe.job.wandb_mode != "disabled":
        extras.require("wandb", "job.wandb_mode")


def _show_notes(recipe: Recipe, progress: Progress) -> None:
    for note in recipe.about.notes:
        progress.say(note)


def _show_start(plan: Plan, progress: Progress) -> None:
    progress.say(f"resuming from {plan.resume.folder}" if plan.resume else f"run: {plan.folder}")


def _own_gpu_gib() -> int | None:
    if not shutil.which("nvidia-smi"):
        return None
    asking = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(asking, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if answer.returncode or not (sizes := answer.stdout.split()):
        return None
    return int(sizes[0]) // 1024 if sizes[0].isdigit() else USUAL_GPU_GIB  # unified memory has none
