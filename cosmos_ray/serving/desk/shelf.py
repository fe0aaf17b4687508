"""Where jobs' files and uploads lie, and when they go. It touches no name that it did not make."""

import json
import re
import secrets
import threading
import time
from collections.abc import Set
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.settings import AppSettings
from cosmos_ray.storage import Place, files_in, locate, names_in, remove_tree

_STAMP = "%Y%m%d_%H%M%S"
_ID = re.compile(r"(?:generate|upload)_(\d{8}_\d{6})_[0-9a-f]{16}")
_FILE = re.compile(rf"{_ID.pattern}/\w+(\.[a-z0-9]+)?", re.ASCII)
_STATUS = "job.json"


def new_id(kind: str) -> str:
    return f"{kind}_{datetime.now(UTC).strftime(_STAMP)}_{secrets.token_hex(8)}"


class Shelf:
    def __init__(self, settings: AppSettings) -> None:
        self.root, self._settings = locate(settings.output_dir), settings
        self.root.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._sizes: dict[str, int] = {}  # by id, the oldest first
        for name in sorted(filter(_ID.fullmatch, names_in(self.root)), key=_born):
            folder = self.root / name
            self._sizes[name] = sum((folder / file).stat().st_size for file in files_in(folder))

    def holds(self, name: str) -> bool:
        return bool(_FILE.fullmatch(name))

    def put(self, owner: str, file: str, data: bytes) -> str:
        (self.root / owner).mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._sizes[owner] = self._sizes.get(owner, 0) + len(data)
        (self.root / owner / file).write_bytes(data)
        return f"{owner}/{file}"

    def upload(self, filename: str, data: bytes) -> str:
        """Of the name, only a plain ending is kept."""
        suffix = PurePosixPath(filename).suffix.lower()
        ending = suffix if re.fullmatch(r"\.[a-z0-9]{1,7}", suffix) else ""
        return self.put(new_id("upload"), f"file{ending}", data)

    def read(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        """Those bytes, and the file's size. A negative `start` counts from its end."""
        try:
            with (place := self._place(name)).open("rb") as file:
                size = place.stat().st_size
                file.seek(min(start, size) if start >= 0 else max(size + start, 0))
                return file.read(length), size
        except OSError as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
                raise
        raise self.missing(name)

    def note(self, job: str, status: dict[str, Any]) -> None:
        self.put(job, _STATUS, json.dumps(status).encode())

    def noted(self, job: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._place(f"{job}/{_STATUS}").read_bytes()))
        except FileNotFoundError:
            raise self.missing(job) from None
        except ValueError:  # the process died while it wrote
            return {"id": job, "status": "running"}

    def sweep(self, busy: Set[str], now: float | None = None) -> None:
        """Removes what is too old, and then the oldest until the rest fits."""
        oldest = (now or time.time()) - self._settings.keep_hours * 3600
        with self._lock:
            over, gone = sum(self._sizes.values()) - self._settings.keep_gib * 2**30, []
            for name in (name for name in self._sizes if name not in busy):
                if over <= 0 and _born(name) >= oldest:
                    break
                over -= self._sizes[name]
                gone.append(name)
            for name in gone:
                del self._sizes[name]
        for name in gone:
            remove_tree(self.root / name)

    def missing(self, name: str) -> Refusal:
        hours = self._settings.keep_hours
        return Refusal(404, f"There is no {name!r:.100}. This server keeps files {hours:g} hours.")

    def _place(self, name: str) -> Place:
        if not self.holds(name) or len(name) > 200:
            raise self.missing(name.removesuffix(f"/{_STATUS}"))
        return self.root / name


def _born(name: str) -> float:
    stamp = "_".join(name.split("_")[1:3])
    return datetime.strptime(stamp, _STAMP).replace(tzinfo=UTC).timestamp()
