"""Paths, text files as people save them, atomic writes and checksums."""

import codecs
import hashlib
import os
from pathlib import Path

import xxhash

from cosmos_ray.errors import UserError

# UTF-32's marks start with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def local_path(text: str, key: str) -> Path:
    """The absolute path that the setting `key` names."""
    if "://" in text:
        raise UserError(f"{key}: {text} is a URL; only paths on this machine are supported.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def encoding_of(head: bytes, default: str = "utf-8") -> str:
    """The encoding that a file's first bytes declare."""
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
    return next(marked, default)


def write_atomically(path: Path, text: str) -> None:
    """After a crash, `path` holds either its old text or all of the new one."""
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
