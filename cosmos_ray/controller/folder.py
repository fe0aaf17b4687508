"""A run's folder, as the driver handles it before and after the loop."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import filelock
import yaml

from cosmos_ray.checkpoint.store import CheckpointStore
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.plan import Plan
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.storage import write_atomically

RESOLVED = "config_resolved.yaml"
_OUTPUTS = ("metrics.jsonl", "samples.jsonl", "export", "checkpoints")


@contextmanager
def occupy(plan: Plan) -> Iterator[Plan]:
    """Lock the folder, record the recipe, and put the checked rows where every actor sees them."""
    folder = plan.folder
    if not (folder / RESOLVED).is_file() and (
        foreign := [n for n in _OUTPUTS if (folder / n).exists()]
    ):
        raise UserError(
            f"job.output_dir: {folder} is not a run, yet has a {foreign[0]}. Choose another folder."
        )
    lock = filelock.FileLock(folder / ".lock", blocking=False, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"job.output_dir: another run is using {folder}.") from None
    except OSError as error:
        raise UserError(f"job.output_dir: cannot write to {folder}: {error}") from None
    rows = folder / ".rows.jsonl"
    try:
        latest = CheckpointStore(folder).latest()
        if latest and (plan.resume is None or latest.manifest != plan.resume.manifest):
            raise UserError(f"job.output_dir: another run has just saved to {folder}. Start again.")
        write_atomically(folder / RESOLVED, _as_yaml(plan.recipe))
        shutil.move(plan.data.training.path, rows)
        data = replace(
            plan.data,
            training=replace(plan.data.training, path=rows),
            validation=plan.data.validation and replace(plan.data.validation, path=rows),
        )
        yield replace(plan, data=data)
    finally:
        rows.unlink(missing_ok=True)
        lock.release()


def export_final(plan: Plan, progress: Progress) -> None:
    """Write `export/` from the last step's checkpoint."""
    from cosmos_ray.checkpoint.export import export

    final = CheckpointStore(plan.folder).latest() or plan.resume
    if final and final.manifest.step == plan.recipe.rl.max_steps:
        progress.doing("exporting")
        export(final, plan.folder / "export")
        progress.say(f"exported {plan.folder / 'export'}")


def _as_yaml(recipe: Recipe) -> str:
    """A recipe in its own right: `${` in a user's text is escaped, so that it stays text."""
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    return text.replace("${", "\\${")
