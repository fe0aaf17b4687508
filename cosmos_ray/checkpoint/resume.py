"""Which checkpoint a run continues from, if the recipe still fits it."""

from typing import Any

from cosmos_ray.checkpoint.store import Checkpoint, CheckpointStore, Damaged, find_checkpoint
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.storage import Place, locate


def resume_point(run: Place, resume: str, identity: dict[str, Any]) -> Checkpoint | None:
    """Reads manifests only."""
    own = CheckpointStore(run).latest()
    chosen = own
    if resume != "auto":
        chosen = None if resume == "off" else find_checkpoint(locate(resume, "rl.resume"))
        if own and (chosen is None or own.folder.resolve() != chosen.folder.resolve()):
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


def newest_sound(run: Place, progress: Progress) -> Checkpoint | None:
    """The run's newest checkpoint that is as it was written. Newer ones are set aside."""
    store, damaged = CheckpointStore(run), {}
    for folder in reversed(store.committed()):
        progress.doing(f"verifying {folder}")
        try:
            (sound := Checkpoint.open(folder)).verify()
        except Damaged as error:
            damaged[folder] = error
            continue
        for bad, reason in damaged.items():
            kept = store.set_aside(bad)
            progress.say(f"warning: {reason} Using {folder.name}; the other is now {kept.name}.")
        return sound
    if damaged:
        raise UserError(
            f"{' '.join(map(str, damaged.values()))} The run has no other checkpoint. Restore "
            f"the files, or remove {store.root} to start afresh."
        )
    return None


def _change(key: str, before: Any, now: Any) -> str:
    if key.endswith(".path"):  # these hold fingerprints, so that files may move
        return f"{key} has other contents than the checkpoint was trained with"
    return f"{key} was {before!r} and is now {now!r}"
