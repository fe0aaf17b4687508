"""Local and s3:// paths, text files as people save them, atomic writes and checksums."""

import codecs
import glob
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash

from cosmos_ray.errors import UserError
from cosmos_ray.storage.s3 import SCHEME, S3Path
from cosmos_ray.storage.workdir import on_this_node

Place = Path | S3Path

# UTF-32's marks start with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def locate(text: str, key: str = "path") -> Place:
    """The absolute path or the s3:// URL that the setting `key` names."""
    if "://" not in text:
        return Path(on_this_node(os.path.abspath(os.path.expanduser(text))))
    scheme, _, rest = text.strip().partition("://")
    bucket, _, inside = rest.partition("/")
    if ":" in bucket and "@" in rest:  # so the message leaves the URL out
        raise UserError(
            f"{key}: keys in a URL would be saved with the run. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY instead."
        )
    if f"{scheme.lower()}://" != SCHEME or not re.fullmatch(r"\w[\w.-]*", bucket):
        raise UserError(
            f"{key}: {text.partition('?')[0]} is a URL, but not s3://BUCKET/PATH. For another "
            "store with S3's protocol, set AWS_ENDPOINT_URL."
        )
    return S3Path(bucket) / inside


def encoding_of(head: bytes, default: str = "utf-8") -> str:
    """The encoding that a file's first bytes declare."""
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
    return next(marked, default)


def write_atomically(path: Place, text: str) -> None:
    """After a crash, `path` holds either its old text or all of the new one."""
    if isinstance(path, S3Path):
        return path.write_text(text)
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def checksum(path: Place) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            digest.update(chunk)
    return digest.hexdigest()


def names_in(folder: Place) -> list[str]:
    """Of what is directly inside; none if there is no such folder."""
    if isinstance(folder, S3Path):
        return sorted(folder.entries())
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def files_in(folder: Place) -> list[str]:
    """At any depth, by relative name."""
    if isinstance(folder, S3Path):
        return sorted(folder.files())
    return sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())


def matching(pattern: Place) -> list[Place]:
    if pattern.is_file():
        return [pattern]
    if isinstance(pattern, Path):
        return [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]
    return [*sorted(pattern.matches())]


def walk(top: Place) -> Iterator[tuple[Place, list[str], list[str]]]:
    """As `os.walk`."""
    if isinstance(top, Path):
        yield from ((Path(name), folders, files) for name, folders, files in os.walk(top))
        return
    entries = top.entries()
    folders = [name for name, entry in entries.items() if not entry.is_file]
    yield top, folders, [name for name, entry in entries.items() if entry.is_file]
    for name in folders:
        yield from walk(top / name)


def remove_tree(folder: Place) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        for name in folder.files():
            (folder / name).unlink()
