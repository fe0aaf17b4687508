"""The text of a user's file, gzipped or not, however it was saved, a piece at a time."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place

MAX_ROW_CHARACTERS = 2**24
CHUNK_CHARACTERS = 2**16
_GZIP = b"\x1f\x8b"
_END_OF_FILE = "\x1a"  # which `copy` on Windows appends

# UTF-32's marks start with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
HEAD_BYTES = 32
_DISGUISED = {
    b"version https://git-lfs": "only a Git LFS pointer. Fetch the file with `git lfs pull`",
    b"{\\rtf1": "rich text. Save it as plain text",
    b"PK\3\4": "a zip, Excel or Word file. Unpack it, or save it as CSV or plain text",
}


def disguise_of(head: bytes) -> str | None:
    """What a file is in spite of its name, and the remedy."""
    return next((what for start, what in _DISGUISED.items() if head.startswith(start)), None)


def is_gzip(path: Place) -> bool:
    """By its first bytes: a browser may unpack a download and keep its name."""
    with path.open("rb") as file:
        return file.read(2) == _GZIP


def suffix_of(path: Place) -> str:
    """The kind of file, in lower case and without `.gz`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return ".tar" if suffix == ".tgz" else suffix


@contextmanager
def open_bytes(path: Place) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            packed = file.read(2) == _GZIP
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file) if packed else file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path}: the gzip file is cut short or corrupt ({error}). Copy or pack it again."
        ) from None


def lines(path: Place, encoding: str) -> Iterator[str]:
    with open_bytes(path) as raw, _as_text(raw, str(path), encoding) as file:
        for number in itertools.count(1):
            try:
                line = file.readline(MAX_ROW_CHARACTERS + 1)
                line.encode()  # fails on the bytes that were escaped
            except UnicodeError:
                raise _not_text(str(path), number, file.encoding) from None
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(f"{path}, line {number}")
            if not line:
                return
            # Joined files have their marks in the middle.
            yield line.removeprefix("\ufeff").replace(_END_OF_FILE, "")


def read_text(path: Place, limit: int = MAX_ROW_CHARACTERS, encoding: str | None = None) -> str:
    """A whole file of at most `limit` characters, in UTF-8 unless it declares otherwise."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    with open_bytes(path) as raw:
        return text_in(raw, str(path), limit, encoding)


def text_in(
    raw: IO[bytes], origin: str, limit: int = MAX_ROW_CHARACTERS, encoding: str | None = None
) -> str:
    pieces, size = [], 0
    for piece in _chunks(raw, origin, encoding):
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            raise UserError(f"{origin}: over {limit} characters. Split or shorten it.")
    if "\0" in (text := "".join(pieces)):
        raise UserError(f"{origin}: not plain text. Save the file as UTF-8.")
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


def chunks(path: Place, encoding: str | None) -> Iterator[str]:
    """For a file that may be one huge line. Without `encoding`, no recipe could name another."""
    with open_bytes(path) as raw:
        yield from _chunks(raw, str(path), encoding)


def _chunks(raw: IO[bytes], origin: str, encoding: str | None) -> Iterator[str]:
    with _as_text(raw, origin, encoding or "utf-8") as file:
        number, chunk = 1, ""
        try:
            while chunk := file.read(CHUNK_CHARACTERS):
                chunk.encode()
                number += chunk.count("\n")
                yield chunk.replace(_END_OF_FILE, "")
        except UnicodeError as error:
            if isinstance(error, UnicodeEncodeError):
                number += chunk.count("\n", 0, error.start)
            raise _not_text(origin, number, file.encoding, bool(encoding)) from None


def too_long(origin: str) -> UserError:
    return UserError(
        f"{origin}: over {MAX_ROW_CHARACTERS} characters. Shorten the row, or keep its media in "
        "files of their own."
    )


def _as_text(raw: IO[bytes], origin: str, encoding: str) -> io.TextIOWrapper:
    """Every line ending becomes a line feed."""
    if disguise := disguise_of(head := raw.read(HEAD_BYTES)):
        raise UserError(f"{origin}: it is {disguise}.")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
    try:
        "".encode(encoding := next(marked, encoding))
    except LookupError:
        raise UserError(f"data.encoding: there is no text encoding {encoding}.") from None
    raw.seek(0)
    return io.TextIOWrapper(raw, encoding, "surrogateescape")


def _not_text(origin: str, line: int, encoding: str, settable: bool = True) -> UserError:
    other = ", or set data.encoding (cp1252 for Excel on a Western Windows)" * settable
    return UserError(f"{origin}, line {line}: not {encoding} text. Save the file as UTF-8{other}.")
