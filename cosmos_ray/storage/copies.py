"""Local copies of what is on S3, for libraries that read and write only local files."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import filelock
import xxhash

from cosmos_ray.storage import Place, files_in
from cosmos_ray.storage.s3 import S3Path, Status

_RECORDS = ".versions"


def cache_for(kind: str, place: S3Path) -> Path:
    """A folder of this node that stands for `place`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cosmos_ray")
    root = Path(os.environ.get("COSMOS_RAY_CACHE") or home).expanduser().absolute()
    endpoint = os.environ.get("AWS_ENDPOINT_URL", "")
    return root / kind / xxhash.xxh3_64_hexdigest(f"{endpoint} {place}".encode())


def mirror(folder: Place, names: Iterable[str] | None = None) -> Path:
    """A local folder in which these files, or all, are as they are in `folder` now."""
    if isinstance(folder, Path):
        return folder
    local, remote = cache_for("files", folder), folder
    listed = folder.files() if names is None else folder.entries()
    inside = [name for name in listed if ".." not in name.split("/")]
    (local / _RECORDS).mkdir(parents=True, exist_ok=True)

    def refresh(name: str) -> None:
        nested = name not in listed and "/" in name and (remote / name).is_file()
        _refresh(remote / name, (remote / name).stat() if nested else listed.get(name), local, name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(refresh, inside if names is None else names))
    return local


def _refresh(source: S3Path, status: Status | None, local: Path, name: str) -> None:
    target, record = local / name, local / _RECORDS / xxhash.xxh3_64_hexdigest(name.encode())
    with filelock.FileLock(record.with_suffix(".lock")):  # a node's ranks download it once
        if status is None or not status.is_file:
            target.unlink(missing_ok=True)
        elif not (target.is_file() and record.is_file() and record.read_text() == str(status)):
            record.unlink(missing_ok=True)
            source.download(draft := record.with_suffix(".part"))
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
            record.write_text(str(status))


def copy_out(source: Place, target: Path) -> None:
    """Copy a folder's files into a local one."""
    for name in files_in(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file := source / name, S3Path):
            file.download(target / name)
        else:
            shutil.copyfile(file, target / name)


def move_in(file: Path, target: Place) -> None:
    """`target` is never half written."""
    if isinstance(target, S3Path):
        target.upload(file)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


@contextmanager
def drafted(folder: Place) -> Iterator[Path]:
    """An empty local folder for large files, which move into `folder` once all are written."""
    draft = folder / ".draft" if isinstance(folder, Path) else cache_for("drafts", folder)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        for name in files_in(draft):
            move_in(draft / name, folder / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def staged(folder: Place) -> Iterator[Path]:
    """A local folder for some small files, which are in `folder` afterwards."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="cosmos-ray-") as scratch:
        yield Path(scratch)
        for name in files_in(Path(scratch)):
            move_in(Path(scratch, name), folder / name)
