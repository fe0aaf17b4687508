"""An s3:// URL with the methods of `pathlib.Path` that runs need. No name is read as a pattern."""

from __future__ import annotations

import contextlib
import posixpath
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from cosmos_ray.storage.s3_client import client

SCHEME = "s3://"
READ_AHEAD_BYTES, PART_BYTES = 2**21, 2**26  # S3 takes 10,000 parts, so files of 625 GiB
_RESUMABLE = {"max_concurrency": 1}  # s3fs's parallel reads give up at a dropped connection


class Status(NamedTuple):
    is_file: bool
    st_size: int
    version: str


@dataclass(frozen=True, order=True)
class S3Path:
    key: str  # from the bucket's name on

    def __str__(self) -> str:
        return SCHEME + self.key

    def __truediv__(self, name: str | PurePosixPath | Path) -> S3Path:
        bucket, _, rest = self.key.partition("/")
        inside = posixpath.normpath("/" + f"{rest}/{name}".lstrip("/"))
        return S3Path(bucket + inside.rstrip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> S3Path:
        return self / ".."

    def absolute(self) -> S3Path:
        return self

    resolve = absolute

    def relative_to(self, other: Any) -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(other.key)

    def stat(self) -> Status:
        with client(str(self)) as s3:
            return _status(s3.info(self.key))

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() is True

    def is_dir(self) -> bool:
        return self._kind() is False

    def entries(self) -> dict[str, Status]:
        """What is directly inside, by name."""
        with contextlib.suppress(FileNotFoundError), client(str(self)) as s3:
            return self._inside(s3.ls(self.key, detail=True))
        return {}

    def files(self) -> dict[str, Status]:
        """At any depth, by relative name."""
        with client(str(self)) as s3:
            return self._inside(s3.find(self.key, detail=True).values())

    def iterdir(self) -> list[S3Path]:
        return [self / name for name in self.entries()]

    def matches(self) -> list[S3Path]:
        """The files that this names as a pattern. As in a shell, `*` skips hidden names."""
        with client(str(self)) as s3:
            found = s3.glob(self.key, detail=True)
        asked = _hidden_parts(self.key)
        return [
            S3Path(key)
            for key, entry in found.items()
            if _status(entry).is_file
            and all(any(fnmatchcase(part, each) for each in asked) for part in _hidden_parts(key))
        ]

    def open(self, mode: str = "rb") -> IO[bytes]:
        with client(str(self)) as s3:
            return s3.open(self.key, mode, READ_AHEAD_BYTES if "r" in mode else PART_BYTES)

    def read_bytes(self) -> bytes:
        with client(str(self)) as s3:
            return s3.cat_file(self.key, **_RESUMABLE)

    def write_bytes(self, data: bytes, exclusive: bool = False) -> None:
        try:
            with client(str(self)) as s3:
                s3.pipe_file(self.key, data, mode="create" if exclusive else "overwrite")
        except OSError as error:  # s3fs knows only AWS's way of refusing
            if re.search("PreconditionFailed|ConditionalRequestConflict", str(error.__cause__)):
                raise FileExistsError(str(self)) from None
            raise

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def upload(self, source: Path) -> None:
        with client(str(self)) as s3:
            s3.put_file(str(source), self.key)

    def download(self, target: Path) -> None:
        with client(str(self)) as s3:
            s3.get_file(self.key, str(target), **_RESUMABLE)

    def replace(self, target: Any) -> None:
        with client(str(self)) as s3:
            s3.cp_file(self.key, target.key)
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        with client(str(self)) as s3:
            s3.rm_file(self.key)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """S3 has no folders, only names with slashes."""

    def _kind(self) -> bool | None:
        try:
            return self.stat().is_file
        except FileNotFoundError:
            return None

    def _inside(self, listing: Any) -> dict[str, Status]:
        """Without the empty objects by which some tools mark a folder."""
        start = self.key + "/"
        named = {e["name"].removeprefix(start): e for e in listing if e["name"].startswith(start)}
        return {name: _status(e) for name, e in named.items() if name and not name.endswith("/")}


def _hidden_parts(key: str) -> list[str]:
    return [part for part in key.split("/") if part.startswith(".")]


def _status(entry: dict[str, Any]) -> Status:
    return Status(entry["type"] == "file", entry["size"], entry.get("ETag", "").strip('"'))
