"""Where an image or a video is, from any usual spelling. Nothing is decoded."""

import base64
import functools
import os
import re
import stat
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import xxhash

from cosmos_ray import storage
from cosmos_ray.data.columns import BadRow
from cosmos_ray.storage.s3 import SCHEME, S3Path, Status

MAX_EMBEDDED_BYTES = 2**28
SAMPLED_BYTES = 2**15  # of each end of a tar's member, to recognise it by

_IMAGES = "jpg jpeg jfif jpe png webp bmp gif tif tiff avif ppm"
_VIDEOS = "mp4 m4v mov mkv webm avi mpg mpeg wmv flv mts m2ts 3gp ogv"
_KIND_OF = dict.fromkeys(_IMAGES.split(), "image") | dict.fromkeys(_VIDEOS.split(), "video")
MEDIA_SUFFIXES = tuple(_KIND_OF)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class Located(NamedTuple):
    fields: dict[str, Any]  # of a message's part
    identity: str  # the same wherever the data folder lies


def media_kind(name: str) -> str | None:
    return _KIND_OF.get(name.rpartition(".")[2].lower())


def locate(source: Any, kind: str, root: str) -> Located:
    if isinstance(source, dict):
        if source.get("bytes") or source.get("data"):
            return _embedded(source.get("bytes") or source["data"], kind)
        if source.get("offset") is not None:
            return _slice(source, kind, root)
        if named := source.get("path") or source.get("url"):
            return locate(named, kind, root)
    if isinstance(source, bytes | bytearray):
        return _embedded(source, kind)
    if not isinstance(source, str | os.PathLike):
        raise BadRow(f"the {kind} must be one path, a data: URL or bytes, not {source!r:.80}.")
    if (name := str(source).strip()).startswith("data:"):
        return _embedded(name, kind)
    if kind == "video" and name.lower().endswith((".jpg", ".jpeg", ".png")):
        raise BadRow(f"the video {name:.200} is one frame. Join the frames into a video file.")
    path, size = _file(name, kind, root)
    written = os.path.relpath(path, root) if path.startswith(root) or ".." in name else path
    return Located({"path": path}, f"{written}:{size}")


def _file(name: str, kind: str, root: str) -> tuple[str, int]:
    if name.lower().startswith("file://"):
        name = unquote(name[len("file://") :].removeprefix("localhost"))
    elif _URL.match(name) and not name.startswith(SCHEME):
        raise BadRow(f"the {kind} {name:.200} is a URL. Download it, and give the file's path.")
    name = storage.as_stored(os.path.expanduser(name.replace("\\", "/")), root)
    path = name if name.startswith(SCHEME) else os.path.join(root, name)
    path = str(storage.locate(path)) if path.startswith(SCHEME) else os.path.normpath(path)
    try:
        size = _size(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        ignore = f" If this is no {kind}, set data.{kind}_column=null."
        raise BadRow(
            f"there is no {kind} file {path:.300}. Mend the path, or set data.media_root to the "
            f"folder that it starts from.{ignore * (kind in ('image', 'video'))}"
        ) from None
    except OSError as error:
        raise BadRow(f"cannot read the {kind} {path:.300}: {error.strerror or error}") from None
    if not size:
        raise BadRow(f"the {kind} {path} is empty or not a file. Name one {kind} file.")
    return path, size


def _size(path: str) -> int:
    """0 for what is not a file."""
    if path.startswith(SCHEME):
        file = S3Path(path.removeprefix(SCHEME))
        return (_listing(file.parent).get(file.name) or file.stat()).st_size
    status = os.stat(path)
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


@functools.lru_cache(256)
def _listing(folder: S3Path) -> dict[str, Status]:
    """One request for a thousand files, where each would take its own."""
    return folder.entries()


@functools.lru_cache(1)
def _remote_shard(path: str, _size: int) -> IO[bytes]:
    """Kept open, since its members come in order and it reads ahead."""
    return storage.locate(path).open("rb")


def _read_at(path: str, size: int, offset: int, count: int) -> bytes:
    if path.startswith(SCHEME):
        (shard := _remote_shard(path, size)).seek(offset)
        return shard.read(count)
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), count, offset)


def _slice(source: dict[str, Any], kind: str, root: str) -> Located:
    path, size = _file(str(source.get("path")), kind, root)
    offset, length = source["offset"], source.get("length")
    if not (type(offset) is type(length) is int and 0 <= offset < offset + length <= size):
        raise BadRow(
            f"the {kind} at offset {offset} with length {length} is empty or not within {path}, "
            f"which has {size} bytes. Copy or pack that file again."
        )
    count = min(length, SAMPLED_BYTES)
    ends = [_read_at(path, size, at, count) for at in (offset, offset + length - count)]
    identity = f"{xxhash.xxh3_64_hexdigest(b''.join(ends))}:{length}"
    return Located({"path": path, "offset": offset, "length": length}, identity)


def _embedded(data: Any, kind: str) -> Located:
    if isinstance(data, str):
        try:
            data = base64.b64decode("".join(data.rpartition("base64,")[2].split()), validate=True)
        except ValueError:
            raise BadRow(
                f"the {kind} {data:.40}... is not valid base64. Encode it again."
            ) from None
    if not isinstance(data, bytes | bytearray) or not 0 < len(data) <= MAX_EMBEDDED_BYTES:
        raise BadRow(f"an embedded {kind} needs 1 to {MAX_EMBEDDED_BYTES} bytes. Use a file.")
    return Located({"data": base64.b64encode(data).decode()}, xxhash.xxh3_64_hexdigest(data))
