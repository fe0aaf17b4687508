"""The folder into which a run's sources are read."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.examples import Checked, read_checked
from cosmos_ray.data.rows import RowSet, append_rows, write_index
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.batch import Example
from cosmos_ray.storage import Place


@dataclass(frozen=True)
class Source:
    key: str  # the section that names it, for messages
    settings: DataSettings
    files: Sequence[Place]
    rows: RowSet
    fingerprint: str
    skipped: int


@dataclass
class Spool:
    path: Path
    fits: Callable[[Example], bool]
    progress: Progress
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def read(self, files: Sequence[Place], settings: DataSettings, key: str) -> Source:
        skipped = 0
        dropped: Counter[str] = Counter()

        def kept() -> Iterator[Checked]:
            nonlocal skipped
            for path in files:
                number = 0
                for number, checked in enumerate(read_checked(path, settings, dropped), 1):
                    if number % 10_000 == 1:
                        self.progress.doing(f"checking {checked.example.origin}")
                    if self.fits(checked.example):
                        yield checked
                    else:
                        skipped += 1
                if not number and len(files) > 1:
                    self.progress.say(f"warning: {path} has no rows")

        if len(files) > 1:
            names = ", ".join(path.name for path in files[:6]) + ", ..." * (len(files) > 6)
            self.progress.say(f"{key}.path: reading {len(files)} files: {names}")
        rows, fingerprint = append_rows(kept(), self.path, self._new_index())
        if skipped:
            self.progress.say(f"{key}.path: left out {skipped} overlong rows")
        for reason, count in (+dropped).items():
            self.progress.say(f"{key}.path: left out {count} {reason}")
        if not rows:
            raise UserError(f"{key}.path: no usable rows in {', '.join(map(str, files[:4]))}.")
        return Source(key, settings, files, rows, fingerprint, skipped)

    def select(self, *chunks: Iterator[np.ndarray]) -> RowSet:
        return write_index(itertools.chain(*chunks), self.path, self._new_index())

    def _new_index(self) -> str:
        return f"{next(self._numbers)}.index"
