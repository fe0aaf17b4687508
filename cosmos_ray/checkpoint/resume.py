"""Which checkpoint a run continues from, if the recipe still fits it."""

from pathlib import Path
from typing import Any

from cosmos_ray.checkpoint.store import Checkpoint, CheckpointStore, find_checkpoint
from cosmos_ray.errors import UserError
from cosmos_ray.storage import local_path


def resume_point(run: Path, resume: str, identity: dict[str, Any]) -> Checkpoint | None:
    own = CheckpointStore(run).latest()
    chosen = own
    if resume != "auto":
        chosen = None if resume == "off" else find_checkpoint(local_path(resume, "rl.resume"))
        if own and (chosen is None or not own.folder.samefile(chosen.folder)):
            raise UserError(
                f"rl.resume={resume} would overwrite the run in {run}, which has reached step "
                f"{own.manifest.step}. Choose another job.name or job.output_dir, or continue it "
                "with rl.resume=auto."
            )
    if chosen:
        before = chosen.manifest.identity
        if changed := [key for key in identity if identity[key] != before.get(key)]:
            changes = "; ".join(_change(key, before.get(key), identity[key]) for key in changed)
            raise UserError(
                f"Cannot resume from {chosen.folder}: {changes}. Undo the change, or start a "
                "new run under another job.name or job.output_dir."
            )
    return chosen


def _change(key: str, before: Any, now: Any) -> str:
    if key.endswith(".path"):  # these hold fingerprints, so that files may move
        return f"{key} has other contents than the checkpoint was trained with"
    return f"{key} was {before!r} and is now {now!r}"
