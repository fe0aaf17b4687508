"""A row's columns, found by any spelling of their names."""

import ast
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.data import DataSettings, PairData
from cosmos_ray.protocols.batch import column_key

MAX_DEPTH = 32
WINDOWS = "t2w_windows"  # the column of Cosmos-Framework's video rows that has their captions

Records = Iterator[tuple[str, Any]]  # each row after the place that it came from

# What else a column may be called, as long as its setting keeps the default.
_OTHER_NAMES = {
    "messages_column": ("conversations", "conversation"),
    "response_column": ("completion", "response", "output", "answer"),
    "image_column": ("images",),
    "video_column": ("videos",),
}
# A string or a closing brace, and the space that stands for a comma in a NumPy array.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s+(?=['"{]))?""")
_key = functools.lru_cache(4096)(column_key)


class BadRow(Exception):
    """The cause and the remedy. Whoever catches it knows the file and the line."""


class Row:
    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values
        self._by_key = {_key(str(name)): value for name, value in values.items()} | values

    def get(self, *names: str) -> Any:
        """The first of these columns that is not blank."""
        for name in names:
            value = self._by_key.get(name)
            if value is None and (value := self._by_key.get(_key(name))) is None:
                continue
            blank = isinstance(value, str) and not value.strip()
            if not (blank or (isinstance(value, float) and math.isnan(value))):
                return value
        return None

    def has(self, name: str) -> bool:
        return _key(name) in self._by_key

    def lacks(self, name: str, remedy: str) -> BadRow:
        return BadRow(
            f"nothing in the column {name!r}; the row has "
            f"{', '.join(map(str, self.values)) or 'no columns'}. Fill it in, or set {remedy}."
        )


class Names:
    """The columns to look in, worked out once for all the rows of a source."""

    def __init__(self, settings: DataSettings) -> None:
        keys = [key for key in type(settings).model_fields if key.endswith("_column")]
        self.changed = {key for key in keys if not settings.is_default(key)}
        self.prompt = settings.prompt_column
        self.messages = self._spellings(settings, "messages_column")
        self.response = self._spellings(settings, "response_column")
        self.media = {k: self._spellings(settings, f"{k}_column") for k in ("image", "video")}

    def _spellings(self, settings: DataSettings, key: str) -> tuple[str, ...]:
        if (name := getattr(settings, key)) is None:
            return ()
        return (name,) if key in self.changed else (name, *_OTHER_NAMES[key])


def caption_columns(settings: SceneData) -> tuple[str, ...]:
    """Where a generator's text is looked for, in this order."""
    usual = ("caption_json", "prompt", "caption", "captions", "text")
    return usual if settings.is_default("prompt_column") else (settings.prompt_column,)


def layout_columns(settings: DataSettings) -> set[str]:
    """A row of any layout has at least one of these."""
    if isinstance(settings, SceneData):
        return {WINDOWS, *map(column_key, caption_columns(settings))}
    names = [settings.prompt_column, *Names(settings).messages, "instruction", "input"]
    if isinstance(settings, PairData):
        names += [settings.chosen_column, settings.rejected_column]
    return set(map(column_key, names))


def names_a_layout(names: Iterable[str], settings: DataSettings) -> bool:
    return not layout_columns(settings).isdisjoint(map(column_key, names))


def parse_cell(value: Any) -> Any:
    """A list or an object that is written as text: JSON, or Python as pandas saves it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, _parse_python):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        plain(parsed)  # for its limit on nesting
        return parsed
    return value


def _parse_python(source: str) -> Any:
    return ast.literal_eval(_ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), source))


def plain(value: Any, depth: int = 0) -> Any:
    """A copy for JSON, in which a short digest stands for embedded media."""
    if isinstance(value, str):
        embedded = value.startswith("data:") and ";base64," in value[:128]
        return _digest(value.encode(errors="replace")) if embedded else value
    if isinstance(value, dict | list | tuple):
        if depth >= MAX_DEPTH:
            raise BadRow(f"nested deeper than {MAX_DEPTH} levels. Flatten it.")
        if isinstance(value, dict):
            return {str(key): plain(child, depth + 1) for key, child in value.items()}
        return [plain(child, depth + 1) for child in value]
    if isinstance(value, bytes | bytearray):
        return _digest(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy, from a user's function


def _digest(data: bytes | bytearray) -> str:
    return f"<{len(data)} bytes, {xxhash.xxh3_64_hexdigest(data)}>"
