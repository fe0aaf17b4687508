"""A data file's bytes and text, gzipped or not, a piece at a time."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, encoding_of

MAX_ROW_CHARACTERS = 2**24
CHUNK_CHARACTERS = 2**16
_GZIP = b"\x1f\x8b"

Records = Iterator[tuple[str, Any]]  # each row after the place that it came from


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
    with _open_text(path, encoding) as file:
        for number in itertools.count(1):
            try:
                line = file.readline(MAX_ROW_CHARACTERS + 1)
                line.encode()  # fails on the bytes that were escaped
            except UnicodeError:
                raise _not_text(path, number, file.encoding) from None
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(f"{path}, line {number}")
            if not line:
                return
            yield line.removeprefix("\ufeff")  # joined files have marks in the middle


def read_text(path: Place, limit: int = MAX_ROW_CHARACTERS, encoding: str | None = None) -> str:
    """A whole file of at most `limit` characters, in UTF-8 unless it declares otherwise."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    pieces, size = [], 0
    for piece in chunks(path, encoding):
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            raise UserError(f"{path}: over {limit} characters. Split or shorten it.")
    if "\0" in (text := "".join(pieces)):
        raise UserError(f"{path}: not plain text. Save the file as UTF-8.")
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def chunks(path: Place, encoding: str | None) -> Iterator[str]:
    """For a file that may be one huge line. Without `encoding`, no recipe could name another."""
    with _open_text(path, encoding or "utf-8") as file:
        number, chunk = 1, ""
        try:
            while chunk := file.read(CHUNK_CHARACTERS):
                chunk.encode()
                number += chunk.count("\n")
                yield chunk
        except UnicodeError as error:
            if isinstance(error, UnicodeEncodeError):
                number += chunk.count("\n", 0, error.start)
            raise _not_text(path, number, file.encoding, bool(encoding)) from None


def too_long(origin: str) -> UserError:
    return UserError(
        f"{origin}: over {MAX_ROW_CHARACTERS} characters. Shorten the row, or keep its media in "
        "files of their own."
    )


@contextmanager
def _open_text(path: Place, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Every line ending becomes a line feed."""
    with open_bytes(path) as raw:
        encoding = encoding_of(raw.read(4), encoding)
        try:
            "".encode(encoding)
        except LookupError:
            raise UserError(f"data.encoding: there is no text encoding {encoding}.") from None
        raw.seek(0)
        with io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
            yield file


def _not_text(path: Place, line: int, encoding: str, settable: bool = True) -> UserError:
    other = ", or set data.encoding (cp1252 for Excel on a Western Windows)" * settable
    return UserError(f"{path}, line {line}: not {encoding} text. Save the file as UTF-8{other}.")
