"""Rows from JSONL and JSON files. Only one row is parsed at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.columns import Records, names_a_layout
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, text

_SPACE = re.compile("[ \t\n\ufeff]*")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN = 32  # this near the end of the buffer, a number or an escape may be cut


def read_jsonl(path: Place, settings: DataSettings) -> Records:
    head = next(text.chunks(path, settings.encoding), "").lstrip()
    if re.match(r"\[|\{[ \t]*\n", head):  # a list, or indented rows
        yield from read_json(path, settings)
        return
    for number, line in enumerate(text.lines(path, settings.encoding), 1):
        if line.strip():
            origin = f"{path}, line {number}"
            yield origin, parse_json(line, origin)


def read_json(path: Place, settings: DataSettings) -> Records:
    """A list of rows, an object around one such list, rows one after another, or columns."""
    for number, (line, row) in enumerate(_rows(_Cursor(path, settings.encoding), settings), 1):
        yield f"{path}, line {line}, item {number}", row


def parse_json(source: str, origin: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise _bad_json(origin, error) from None


def read_document(path: Place, encoding: str | None) -> Any:
    """A file that is one value, of no more than a row's size."""
    cursor = _Cursor(path, encoding)
    value = cursor.value()
    if cursor.peek():
        raise cursor.error("expecting the end of the file")
    return value


class _Cursor:
    """A window on a file for Python's own decoder: ijson has no line numbers and refuses NaN."""

    def __init__(self, path: Place, encoding: str | None) -> None:
        self.path, self.line, self.passed = path, 1, 0  # characters, but for punctuation
        self._chunks = text.chunks(path, encoding)
        self._text, self._at = "", 0

    def peek(self) -> str:
        """The next character after any white space; empty at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = self._near_end(error.pos) or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise self.error(error) from None
            except (ValueError, RecursionError) as error:
                raise self.error(error) from None
            else:
                self._check_length(end)
                if not (self._near_end(end) and self._read_more()):
                    self._advance(end)
                    return value

    def members(self, closing: str) -> Iterator[int]:
        """Stops before each member of a list or object that was just opened, giving its line."""
        if self.skip(closing):
            return
        while True:
            self.peek()
            yield self.line
            if self.skip(closing):
                return
            if not self.skip(","):
                raise self.error(f"expecting ',' or '{closing}'")

    def error(self, reason: Exception | str) -> UserError:
        return _bad_json(f"{self.path}, line {self.line}", reason)

    def _near_end(self, position: int) -> bool:
        return position > len(self._text) - _LONGEST_TOKEN

    def _check_length(self, end: int) -> None:
        if end - self._at > text.MAX_ROW_CHARACTERS:
            raise text.too_long(f"{self.path}, line {self.line}")

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self.passed += position - self._at
        self._at = position

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long row is parsed only a few times."""
        self._check_length(len(self._text) - _LONGEST_TOKEN)
        count = (len(self._text) - self._at) // text.CHUNK_CHARACTERS + 1
        if more := "".join(itertools.islice(self._chunks, count)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _rows(cursor: _Cursor, settings: DataSettings) -> Iterator[tuple[int, Any]]:
    if cursor.skip("{"):
        yield from _unwrap(cursor, settings)
    while cursor.peek():
        if cursor.skip("["):
            yield from ((line, cursor.value()) for line in cursor.members("]"))
        else:
            yield cursor.line, cursor.value()


def _unwrap(cursor: _Cursor, settings: DataSettings) -> Iterator[tuple[int, Any]]:
    """The file's first object is a row, unless it holds a list of them."""
    start, rows_key = cursor.line, None
    row: dict[str, Any] = {}

    def check_length(remedy: str) -> None:
        if rows_key is None and cursor.passed > text.MAX_ROW_CHARACTERS:
            raise UserError(
                f"{cursor.path}, line {start}: over {text.MAX_ROW_CHARACTERS} characters in one "
                f"row. {remedy}."
            )

    for _ in cursor.members("}"):
        if not isinstance(key := cursor.value(), str) or not cursor.skip(":"):
            raise cursor.error("expecting a name in quotes and ':'")
        if names_a_layout([*row, key], settings) or not cursor.skip("["):
            row[key] = cursor.value()
            check_length("If it holds many rows, put them in a list")
            continue
        items = ((line, cursor.value()) for line in cursor.members("]"))
        first = list(itertools.islice(items, 1))
        items_are_rows = first and _is_row(first[0][1], key, settings)
        if not items_are_rows:
            row[key] = []
            for _, item in itertools.chain(first, items):
                row[key].append(item)
                check_length(f"If {key!r} holds the rows, set data.prompt_column")
        elif rows_key is None:
            rows_key = key
            yield from itertools.chain(first, items)
        else:
            raise UserError(
                f"{cursor.path}, line {cursor.line}: both {rows_key!r} and {key!r} hold rows. "
                "Save each list in a file of its own."
            )
    if rows_key is None:
        by_column = not cursor.peek() and _holds_columns(row, settings)
        yield from ((start, each) for each in (_transposed(row) if by_column else [row]))
    elif names_a_layout(row, settings):
        raise UserError(
            f"{cursor.path}, line {start}: this is a row, yet {rows_key!r} holds rows too. Put "
            "the rows in one list, or save them as JSONL."
        )


def _holds_columns(table: dict[str, Any], settings: DataSettings) -> bool:
    """As pandas saves a frame by default, or as a dictionary of equally long lists."""
    if not names_a_layout(table, settings):
        return False
    first, *_ = columns = list(table.values())
    if isinstance(first, dict):
        alike = all(isinstance(each, dict) and each.keys() == first.keys() for each in columns)
        return alike and bool(first) and all(map(str.isdecimal, first))
    if not all(isinstance(each, list) and len(each) == len(first) > 0 for each in columns):
        return False
    # One chat is a list too, of messages.
    leading = (each[0] for name, each in table.items() if names_a_layout([name], settings))
    return not any(isinstance(cell, dict) for cell in leading)


def _transposed(table: dict[str, Any]) -> Iterator[dict[str, Any]]:
    first = next(iter(table.values()))
    for at in first if isinstance(first, dict) else range(len(first)):
        yield {name: column[at] for name, column in table.items()}


def _is_row(item: Any, key: str, settings: DataSettings) -> bool:
    unknown_columns = settings.transform is not None and key in ("data", "rows")
    return isinstance(item, dict) and (unknown_columns or names_a_layout(item, settings))


def _bad_json(origin: str, error: Exception | str) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
        error = f"{error.msg.removesuffix(' at')} near {near!r}" if near else "it is empty"
    elif isinstance(error, RecursionError):
        error = "nested too deeply"
    return UserError(f"{origin}: not valid JSON: {error}. Mend it there.")
