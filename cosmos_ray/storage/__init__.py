"""Local and s3:// paths, listings, atomic writes and checksums."""

import glob
import os
import re
import shutil
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import xxhash

from cosmos_ray.errors import UserError
from cosmos_ray.storage.s3 import SCHEME, S3Path
from cosmos_ray.storage.workdir import on_this_node

Place = Path | S3Path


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


def as_stored(name: str, folder: str) -> str:
    """A Mac may store the accents of a file's name apart from their letters."""
    if name.isascii():
        return name
    forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((form for form in forms if os.path.exists(os.path.join(folder, form))), name)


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
        # A folder that is there is no pattern, though it be named `run [2]`.
        top = next(folder for folder in pattern.absolute().parents if os.path.isdir(folder))
        found = glob.glob(os.path.relpath(pattern, top), root_dir=top, recursive=True)
        return [top / name for name in sorted(found)]
    return [*sorted(pattern.matches())]


def walk(top: Place) -> Iterator[tuple[Place, list[str], list[str]]]:
    """As `os.walk`. A link is followed unless it leads to what is walked anyway."""
    if isinstance(top, Path):
        yield from _walk_local(top, [top.resolve()])
        return
    entries = top.entries()
    folders = [name for name, entry in entries.items() if not entry.is_file]
    yield top, folders, [name for name, entry in entries.items() if entry.is_file]
    for name in folders:
        yield from walk(top / name)


def _walk_local(top: Path, roots: list[Path]) -> Iterator[tuple[Place, list[str], list[str]]]:
    for name, folders, files in os.walk(top):
        real = (folder := Path(name)).resolve()
        folders[:] = [child for child in folders if real / child not in roots]
        yield folder, folders, files
        for link in sorted(filter(Path.is_symlink, (folder / child for child in folders))):
            target = link.resolve()
            leads_up = real.is_relative_to(target) or roots[0].is_relative_to(target)
            if not leads_up and not any(map(target.is_relative_to, roots)):
                roots.append(target)
                yield from _walk_local(link, roots)


def remove_tree(folder: Place) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        for name in folder.files():
            (folder / name).unlink()
