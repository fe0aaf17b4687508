"""A run's folder, as the driver handles it before and after the loop."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from cosmos_ray.checkpoint.resume import newest_sound
from cosmos_ray.checkpoint.store import CheckpointStore, exported_step
from cosmos_ray.config.sections import Recipe
from cosmos_ray.config.stages import leaves
from cosmos_ray.controller.model_check import RESOLVED
from cosmos_ray.controller.plan import Plan
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.storage import Place, workdir, write_atomically
from cosmos_ray.storage.lease import Lease, lease
from cosmos_ray.storage.runs import has_stages, whole_run

OUTPUTS = ("metrics.jsonl", "samples.jsonl", "samples", "export", "checkpoints")
# Where a run happens, not what it computes. Model and data are compared by their contents.
_INCIDENTAL = ("about.", "job.", "cluster.", "rl.resume")
PLACES = ("model.path", "teacher.path", "adapters.path", ".revision", "data.path")
_UPKEEP = ("trainer.", "rl.save_every", "rl.keep_", "rollout.placement")
_RESOURCES = (".workers", ".cpus", ".threads")


def check_folder(plan: Plan, progress: Progress) -> None:
    """Refuse to write over anything that this run could not make again."""
    require_writable(folder := plan.folder)
    remedy = "Choose another job.name or job.output_dir."
    if has_stages(folder):
        raise UserError(f"job.output_dir: {folder} is a run with stages. {remedy}")
    if not (folder / RESOLVED).is_file():
        if foreign := [name for name in OUTPUTS if (folder / name).exists()]:
            raise UserError(
                f"job.output_dir: {folder} is not a run, yet has {foreign[0]}. {remedy}"
            )
    elif not CheckpointStore(folder).committed():
        if (folder / "export").exists() and not plan.complete:
            raise UserError(
                f"job.output_dir: {folder} has a trained model, and no checkpoint to go on "
                f"from. {remedy}"
            )
    elif changed := ", ".join(_changed_keys(plan)):
        if plan.complete:
            raise UserError(
                f"The run in {folder} is complete, and had other values of {changed}. {remedy}"
            )
        progress.say(f"changed since the run last started: {changed}")


def require_writable(folder: Place) -> None:
    if isinstance(folder, Path):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"job.output_dir: {existing} is not a folder that can be written to.")
    elif folder.is_file():
        raise UserError(f"job.output_dir: {folder} is a file.")


@contextmanager
def occupy(plan: Plan, progress: Progress, held: Lease | None = None) -> Iterator[Plan]:
    """Lock the folder, settle on a sound checkpoint, and record the recipe."""
    folder, rows = plan.folder, plan.desk / ".rows"
    scratch = rows if plan.desk == folder else plan.desk
    with nullcontext(held) if held else lease(whole_run(folder), progress.say) as held:
        folder.mkdir(parents=True, exist_ok=True)
        latest = CheckpointStore(folder).latest()
        if latest and (plan.resume is None or latest.manifest != plan.resume.manifest):
            raise UserError(f"job.output_dir: another run has just saved to {folder}. Start again.")
        if not (own := newest_sound(folder, progress)) and plan.resume:
            progress.doing(f"verifying {plan.resume.folder}")
            plan.resume.verify()
        shutil.rmtree(scratch, ignore_errors=True)
        CheckpointStore(folder).discard_unfinished()  # which may be what filled the disk
        write_atomically(folder / RESOLVED, as_yaml(plan.recipe))
        plan.desk.mkdir(parents=True, exist_ok=True)
        try:
            yield replace(plan, data=plan.data.move_to(rows), resume=own or plan.resume, lease=held)
        finally:
            if not held.lost:
                shutil.rmtree(scratch, ignore_errors=True)


def export_final(plan: Plan, step: int, progress: Progress) -> None:
    """Write `export/` from the last step's checkpoint, unless it is there already."""
    final, target = CheckpointStore(plan.folder).latest() or plan.resume, plan.folder / "export"
    fresh = step > plan.first_step  # else the checkpoint has been verified, and may be exported
    if final and final.manifest.step == step and (fresh or exported_step(target) != step):
        progress.doing("exporting")
        if fresh:
            final.verify()
        from cosmos_ray.checkpoint.export import export

        progress.say(f"exported {target}{export(final, target)}")


def as_yaml(recipe: Recipe | dict[str, Any]) -> str:
    """A recipe in its own right: `${` in a user's text is escaped, so that it stays text."""
    values = recipe if isinstance(recipe, dict) else recipe.model_dump(mode="json")
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    if unpacked := workdir.root():  # the next job will have it elsewhere
        text = text.replace(f"{unpacked}/", "./")
    return text.replace("${", "\\${")


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """By dotted key, as they are recorded, without those that say where a run happens."""
    recorded = leaves(yaml.safe_load(as_yaml(recipe)))
    return {key: value for key, value in recorded if not key.startswith(_INCIDENTAL)}


def is_upkeep(key: str) -> bool:
    """Whether a result still stands once this key has changed."""
    return key.startswith(_UPKEEP) or key.endswith(_RESOURCES)


def _changed_keys(plan: Plan) -> list[str]:
    try:
        before = dict(leaves(yaml.safe_load((plan.folder / RESOLVED).read_bytes())))
    except yaml.YAMLError as error:
        raise UserError(f"{plan.folder / RESOLVED} is damaged: {error}") from None
    now = settings_of(plan.recipe).items()
    return [k for k, value in now if before.get(k, value) != value and not k.endswith(PLACES)]
