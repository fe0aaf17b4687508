"""Checked examples and their index on disk, so that any can be read without the others."""

import json
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from cosmos_ray.data.examples import Checked
from cosmos_ray.protocols.batch import Example

ENTRY = np.dtype([("offset", "<u8"), ("question", "<u8")])
CHUNK_ENTRIES = 2**16

_PACKED = struct.Struct("<QQ")
_encode = json.JSONEncoder(default=str).encode


@dataclass(frozen=True)
class RowSet:
    path: Path  # of the examples, a line each; several sets share it
    index: str  # the file beside it that has an `ENTRY` for each row of this set
    size: int

    def __len__(self) -> int:
        return self.size

    def examples(self, indices: Sequence[int]) -> list[Example]:
        with self.path.with_name(self.index).open("rb") as index:
            places = (range(self.size)[at] * _PACKED.size for at in indices)
            entries = (os.pread(index.fileno(), _PACKED.size, place) for place in places)
            return list(self.read(_PACKED.unpack(entry)[0] for entry in entries))

    def read(self, offsets: Iterable[int]) -> Iterator[Example]:
        with self.path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                fields = json.loads(file.readline())
                lists = {name: fields[name] or () for name in ("replies", "clips")}
                yield Example(**fields | lists)

    def entries(self) -> Iterator[np.ndarray]:
        """In chunks, read rather than mapped: mapped pages would count as this process's memory."""
        with self.path.with_name(self.index).open("rb") as index:
            for start in range(0, self.size, CHUNK_ENTRIES):
                yield np.fromfile(index, ENTRY, min(CHUNK_ENTRIES, self.size - start))

    def first(self, count: int | None) -> "RowSet":
        return self if count is None else replace(self, size=min(count, self.size))


def append_rows(rows: Iterable[Checked], path: Path, index: str) -> tuple[RowSet, str]:
    """Also gives a fingerprint of all the rows in order."""
    digest, size = xxhash.xxh3_128(), 0
    with path.open("ab") as file, path.with_name(index).open("wb") as entries:
        offset = file.tell()
        for example, question, content in rows:
            entries.write(_PACKED.pack(offset, question))
            offset += file.write(_encode(vars(example)).encode() + b"\n")
            digest.update(content)
            size += 1
    return RowSet(path, index, size), digest.hexdigest()


def write_index(chunks: Iterable[np.ndarray], path: Path, index: str) -> RowSet:
    """A new set of rows that are in `path` already."""
    with path.with_name(index).open("wb") as file:
        size = sum(file.write(chunk.tobytes()) for chunk in chunks) // ENTRY.itemsize
    return RowSet(path, index, size)
