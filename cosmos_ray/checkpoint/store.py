"""A run's checkpoints: one manifest commits all roles, and only then are older ones removed."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, checksum, files_in, names_in, remove_tree, write_atomically
from cosmos_ray.storage.runs import last_stage

FORMAT_VERSION = 1
MANIFEST, EXPORT_RECORD = "manifest.json", "cosmos_ray.json"
LATEST, BEST = "latest_checkpoint.txt", "best_checkpoint.txt"


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    step: int
    rows_seen: int  # the position in the order of training rows
    identity: dict[str, Any]  # by key, what must be the same for a resume to mean anything
    precision: str  # what the model computed in, and is exported in
    score: float | None = None  # of this step's validation; higher is better
    yardstick: str = ""  # stands for the validation rows and rewards behind the score
    callbacks: dict[str, Any] = field(default_factory=dict)  # the state of each
    stopped_by: str = ""  # stands for the callbacks that ended the run here, if any did
    undecodable: int = 0  # how many of the rows seen were skipped for that
    checksums: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Checkpoint:
    folder: Place
    manifest: Manifest

    @classmethod
    def open(cls, folder: Place) -> "Checkpoint":
        try:
            values = json.loads((folder / MANIFEST).read_bytes())
            if values.pop("seal", None) not in (None, _seal(values)):
                raise ValueError
            if (version := values["format_version"]) != FORMAT_VERSION:
                raise UserError(
                    f"{folder} has format version {version}, and this release reads "
                    f"{FORMAT_VERSION}. Upgrade cosmos_ray."
                )
            return cls(folder, Manifest(**values))
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{folder / MANIFEST} is missing or damaged.") from None

    def verify(self) -> None:
        """DCP itself loads a damaged file without a word."""

        def check(name: str) -> None:
            path = self.folder / name
            if not path.is_file() or checksum(path) != self.manifest.checksums[name]:
                raise Damaged(f"{path} is missing or damaged.")

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(check, self.manifest.checksums))


class CheckpointStore:
    def __init__(self, run: Place) -> None:
        self.root = run / "checkpoints"
        self._opened: dict[Place, Checkpoint] = {}  # a manifest never changes

    def committed(self) -> list[Place]:
        """Oldest first, damaged ones included: the pointer's may even have lost its manifest."""
        return [
            folder
            for folder in self._folders()
            if folder in self._opened or (folder / MANIFEST).is_file() or self._is_named(folder)
        ]

    def complete(self) -> list[Checkpoint]:
        """Those whose manifest is sound."""
        folders = self.committed()
        for folder in set(folders) - self._opened.keys():
            with contextlib.suppress(Damaged):
                self._opened[folder] = Checkpoint.open(folder)
        return [self._opened[folder] for folder in folders if folder in self._opened]

    def latest(self) -> Checkpoint | None:
        return next(reversed(self.complete()), None)

    def best(self) -> Checkpoint | None:
        """Among those that were validated as the newest was."""
        complete = self.complete()
        alike = [c for c in complete if c.manifest.yardstick == complete[-1].manifest.yardstick]
        scored = [found for found in alike if found.manifest.score is not None]
        return max(scored, key=lambda found: found.manifest.score or 0.0, default=None)

    def begin(self, step: int) -> Place:
        """An empty folder for `step`."""
        self.discard_unfinished()
        folder = self.root / f"iter_{step:06d}"
        folder.mkdir(parents=True)
        return folder

    def discard_unfinished(self) -> None:
        for folder in set(self._folders()) - set(self.committed()):
            remove_tree(folder)

    def commit(self, folder: Place, manifest: Manifest, known: dict[str, str]) -> Checkpoint:
        """`known` has the checksums that the workers took of their own, large files, by name."""
        names = files_in(folder)
        if unseen := known.keys() - names:
            raise UserError(
                f"job.output_dir: a trainer wrote {folder / min(unseen)}, which the controller "
                "cannot see. Every node must share the run's folder."
            )
        sums = {name: known.get(name) or checksum(folder / name) for name in names}
        values = json.loads(json.dumps(asdict(manifest) | {"checksums": sums}))
        text = json.dumps(values | {"seal": _seal(values)}, indent=1)
        write_atomically(folder / MANIFEST, text + "\n")
        self.update_pointers()
        return Checkpoint.open(folder)

    def set_aside(self, folder: Place) -> Place:
        """Keep a damaged checkpoint, under a name that no run looks at."""
        target = self.root / f"damaged_{folder.name}"
        remove_tree(target)
        if isinstance(folder, Path):
            folder.rename(str(target))
        else:
            for name in sorted(files_in(folder), key=MANIFEST.__eq__):
                (folder / name).replace(target / name)
        self._opened.pop(folder, None)
        self.update_pointers()
        return target

    def update_pointers(self) -> None:
        for name, found in ((BEST, self.best()), (LATEST, self.latest())):
            if found:
                write_atomically(self.root / name, found.folder.name + "\n")
            else:
                (self.root / name).unlink(missing_ok=True)

    def prune(self, keep_last: int, keep_best: bool) -> None:
        """`keep_last=0` keeps all."""
        best = self.best() if keep_best else None
        for old in self.complete()[:-keep_last]:
            if old != best:
                (old.folder / MANIFEST).unlink()  # first, so that half a removal is no checkpoint
                del self._opened[old.folder]
                remove_tree(old.folder)
        self.update_pointers()

    def _is_named(self, folder: Place) -> bool:
        pointer = self.root / LATEST
        named = pointer.is_file() and pointer.read_bytes().strip() == folder.name.encode()
        return named and bool(files_in(folder))

    def _folders(self) -> list[Place]:
        names = [name for name in names_in(self.root) if re.fullmatch(r"iter_\d+", name)]
        return [self.root / name for name in sorted(names, key=lambda name: int(name[5:]))]


def _seal(values: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def exported_step(folder: Place) -> int | None:
    path = folder / EXPORT_RECORD
    return json.loads(path.read_bytes())["step"] if path.is_file() else None


def find_checkpoint(path: Place, best: bool = False) -> Checkpoint:
    """`path` is a checkpoint, a run, or a run's `checkpoints` folder."""
    if (path / MANIFEST).is_file():
        return Checkpoint.open(path)
    path = last_stage(path)
    store = CheckpointStore(path.parent if (path / LATEST).is_file() else path)
    if not best and (committed := store.committed()):
        return Checkpoint.open(committed[-1])
    if found := store.best():
        return found
    kind = "validated" if best and store.latest() else "complete"
    raise UserError(f"{path} holds no {kind} checkpoint. Name a run's folder or an iter_* folder.")
