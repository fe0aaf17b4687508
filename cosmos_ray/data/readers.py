"""Records from JSONL, JSON, CSV and Parquet files, each with the place that it came from."""

import csv
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import column_key
from cosmos_ray.storage import encoding_of

MAX_ROW_CHARACTERS = 2**24
MAX_JSON_BYTES = 2**29  # a .json file is parsed whole
MAX_LINES_BEFORE_HEADER = 20

Records = Iterator[tuple[str, Any]]


def read_records(path: Path, key_column: str, encoding: str = "utf-8") -> Records:
    """`key_column` is one that every row has; it tells a CSV's header from a title."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"{path}: unknown kind of data file; the kinds are {', '.join(READERS)}.")
    try:
        yield from reader(path, key_column, encoding)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error}") from None


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open("rb") as raw:
        encoding = encoding_of(raw.read(4), encoding)
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"data.encoding: there is no text encoding {encoding}.") from None
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
        for number in itertools.count(1):
            try:
                line = file.readline(MAX_ROW_CHARACTERS + 1)
                line.encode()  # fails on the bytes that were escaped
            except UnicodeError:
                raise UserError(
                    f"{path}, line {number}: not {encoding} text. Save the file as UTF-8, or set "
                    "data.encoding (cp1252 for Excel on a Western Windows)."
                ) from None
            if len(line) > MAX_ROW_CHARACTERS and path.suffix.lower() != ".json":
                raise UserError(f"{path}, line {number}: over {MAX_ROW_CHARACTERS} characters.")
            if not line:
                return
            yield line.removeprefix("\ufeff")  # joined files have marks in the middle


def _read_jsonl(path: Path, key_column: str, encoding: str) -> Records:
    first = True
    for number, line in enumerate(_lines(path, encoding), 1):
        if not line.strip(" \t\r\n\x1a"):
            continue
        if first and (line.lstrip().startswith("[") or line.strip() == "{"):
            yield from _read_json(path, key_column, encoding)
            return
        first = False
        try:
            yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, number, error) from None


def _read_json(path: Path, key_column: str, encoding: str) -> Records:
    """A list of rows, an object around one such list, or rows one after another."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path}: JSON may have at most {MAX_JSON_BYTES} bytes. Save it as JSONL.")
    text = "".join(_lines(path, encoding)).rstrip()
    decoder, values, at = json.JSONDecoder(), [], 0
    while at < len(text):
        if text[at].isspace():
            at += 1
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, getattr(error, "lineno", 1), error) from None
        values += value if isinstance(value, list) else _unwrap(value, key_column)
    for number, value in enumerate(values, 1):
        yield f"{path}, item {number}", value


def _unwrap(value: Any, key_column: str) -> list[Any]:
    if isinstance(value, dict) and column_key(key_column) not in map(column_key, value):
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1 and column_key(key_column) in map(column_key, lists[0][0]):
            return lists[0]
    return [value]


def _bad_json(path: Path, line: int, error: Exception) -> UserError:
    reason = "nested too deeply" if isinstance(error, RecursionError) else error
    return UserError(f"{path}, line {line}: not valid JSON: {getattr(error, 'msg', reason)}.")


def _read_csv(path: Path, key_column: str, encoding: str) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(path, encoding)
    start, delimiter, header = _find_header(path, lines, key_column)
    names = [column_key(name) for name in header if name]
    if len(set(names)) < len(names):
        raise UserError(f"{path}, line {start}: two columns have one name: {', '.join(header)}.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        origin = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = [cell.strip().replace("\r\n", "\n") for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(f"{origin}: not valid CSV: {error}. Check its quotes.") from None
        if any(cells[len(header) :]):
            raise UserError(
                f"{origin}: {len(cells)} cells under {len(header)} columns. Put quotes around "
                f"cells that contain {delimiter!r}."
            )
        if any(cells) and cells[: len(header)] != header:  # joined files repeat their header
            yield origin, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(path: Path, lines: Iterator[str], key_column: str) -> tuple[int, str, list[str]]:
    """The first line that names `key_column`, and the separator that splits it most."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    first = ""
    for number, line in enumerate(itertools.islice(lines, MAX_LINES_BEFORE_HEADER + 1), 1):
        first = first or line.strip()
        splits = {
            delimiter: [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            for delimiter in (usual, ",", ";", "\t", "|")
        }
        fitting = [d for d in splits if column_key(key_column) in map(column_key, splits[d])]
        if fitting:
            delimiter = max(fitting, key=lambda d: len(splits[d]))
            return number, delimiter, splits[delimiter]
    raise UserError(
        f"{path}: no header with the column {key_column!r}; the file starts with {first[:200]!r}. "
        "Set data.prompt_column."
    )


def _read_parquet(path: Path, key_column: str, encoding: str) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not valid Parquet: {error}") from None


READERS: dict[str, Callable[[Path, str, str], Records]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
