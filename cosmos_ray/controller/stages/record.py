"""What the folder remembers of each stage, so that a rerun skips it or refuses a change to it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from cosmos_ray.checkpoint.store import CheckpointStore, exported_step
from cosmos_ray.config.validate import dotted_keys
from cosmos_ray.controller.folder import PLACES, is_upkeep, settings_of
from cosmos_ray.controller.stages.listing import Stage, Staged
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, names_in, write_atomically
from cosmos_ray.storage.runs import STAGES

RECORD = "stage.json"


@dataclass(frozen=True)
class Record:
    after: list[str]
    settings: dict[str, Any]
    last_step: int | None = None  # once it has finished and exported


def read(folder: Place) -> Record | None:
    try:
        return Record(**json.loads((folder / RECORD).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise UserError(f"{folder / RECORD} is damaged. Restore it, or remove it.") from None


def write(stage: Stage, last_step: int | None = None) -> None:
    record = Record([*stage.after], _settings(stage), last_step)
    write_atomically(stage.folder / RECORD, json.dumps(asdict(record), indent=1))


def finished_at(stage: Stage) -> int | None:
    """Its last step, if it has finished just as it is asked for now. Opens no data or model."""
    record = read(stage.folder)
    return _last_step(stage.folder, record) if record and not _changes(stage, record) else None


def skipped_at(stage: Stage, staged: Staged) -> int | None:
    """The same, unless its own run has something to refuse, or the final export to make again."""
    step = finished_at(stage)
    unexported = stage is staged.stages[-1] and exported_step(stage.folder / "export") != step
    return None if unexported or stage.recipe.rl.resume == "off" else step


def refuse_changes(staged: Staged) -> None:
    """A stage that has saved anything rests on those before it."""
    folders = {name: staged.folder / STAGES / name for name in names_in(staged.folder / STAGES)}
    records = {name: r for name, each in folders.items() if each.is_dir() and (r := read(each))}
    begun = {
        name: record
        for name, record in records.items()
        if record.last_step or CheckpointStore(folders[name]).committed()
    }
    for stage in staged.stages:
        later = [name for name, record in begun.items() if stage.name in record.after]
        record, stale = begun.get(stage.name), later
        if record and record.after != [*stage.after]:
            was, now = (", ".join(names) or "none" for names in (record.after, stage.after))
            why, stale = f"it followed {was}, and would now follow {now}", [stage.name, *later]
        elif not later:
            continue
        elif not (record and _last_step(stage.folder, record)):
            why = f"{stage.folder} is no longer as stage {later[0]} found it"
        elif changed := [key for key in _changes(stage, record) if not key.endswith(PLACES)]:
            why = f"{', '.join(changed)} changed after stage {later[0]} began from its result"
        else:
            continue
        raise UserError(
            f"stage {stage.name}: {why}. Undo the change, choose another job.name, or remove "
            f"{' and '.join(str(folders[name]) for name in stale)} to train those stages again."
        )


def _last_step(folder: Place, record: Record) -> int | None:
    latest = CheckpointStore(folder).latest()  # they may have been removed to free the disk
    return None if latest and latest.manifest.step != record.last_step else record.last_step


def _settings(stage: Stage) -> dict[str, Any]:
    """The same wherever the run's folder lies, and on whichever machines it goes on."""
    inside = f"{stage.folder.parent}/"
    return {
        key: value.replace(inside, f"{STAGES}/") if isinstance(value, str) else value
        for key, value in settings_of(stage.recipe).items()
        if not is_upkeep(key)
    }


def _changes(stage: Stage, record: Record) -> list[str]:
    """A key that only one side has is new in this release, unless it is in a free mapping."""
    now, before = _settings(stage), record.settings
    known = set(dotted_keys(type(stage.recipe)))
    changed = [k for k, v in now.items() if before.get(k, v if k in known else None) != v]
    return changed + [
        k for k in before if k not in now and k.startswith(tuple(f"{each}." for each in known))
    ]
