"""Read sample files: JSON or YAML with one sample or a list of them, and JSONL."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cosmos_ray.config.extent import check_extent
from cosmos_ray.config.yaml_text import documents_in
from cosmos_ray.data.json_files import parse_json
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, locate, matching
from cosmos_ray.storage.text import read_text, suffix_of

KEY = "--input-files"
SUFFIXES = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")
MAX_FILE_BYTES, MAX_VALUES, MAX_DEPTH = 2**28, 100_000, 32


@dataclass(frozen=True)
class Entry:
    values: dict[str, Any]
    origin: str
    folder: Place  # where its relative paths start
    name: str  # unless it gives one


def read_entries(patterns: Iterable[str]) -> list[Entry]:
    files: dict[str, Place] = {}
    for pattern in patterns:
        if (place := locate(pattern, KEY)).is_dir():
            raise UserError(f"{KEY}: {pattern} is a folder. Name its files: '{place / '*.json'}'.")
        if not (found := [file for file in matching(place) if file.is_file()]):
            raise UserError(f"{KEY}: there is no file {pattern}.")
        files |= {str(file): file for file in found}
    return [entry for name in sorted(files) for entry in entries_in(files[name])]


def entries_in(file: Place) -> list[Entry]:
    if (suffix := suffix_of(file)) not in SUFFIXES:
        raise UserError(f"{file}: a sample file's name ends in {', '.join(SUFFIXES)}.")
    text = read_text(file, MAX_FILE_BYTES)
    if suffix in (".jsonl", ".ndjson") and not re.match(r"\s*(\[|\{[ \t]*\n)", text):
        rows, several = list(_lines(text, file)), True
    else:
        whole = _yaml(text, file) if suffix in (".yaml", ".yml") else _json(text, file)
        several = isinstance(whole, list) or suffix in (".jsonl", ".ndjson")
        items = whole if isinstance(whole, list) else [whole]
        rows = [(f"{file}" + f", item {n}" * several, item) for n, item in enumerate(items, 1)]
    if not rows:
        raise UserError(f"{file} holds no sample.")
    stem = file.name[: file.name.lower().rindex(suffix)]
    return [
        Entry(checked(values, origin), origin, file.parent, f"{stem}_{row}" if several else stem)
        for row, (origin, values) in enumerate(rows)
    ]


def _lines(text: str, file: Place) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{file}, line {number}", _json(line, file, number)


def _json(text: str, file: Place, line: int = 1) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{file}, from line {line}: duplicate key {key}. Keep one.")
        return fields

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        return parse_json(text, f"{file}, line {line + getattr(error, 'lineno', 1) - 1}")


def _yaml(text: str, file: Place) -> Any:
    try:
        documents = documents_in(text)
    except ValueError as error:
        raise UserError(f"{file}: {error}") from None
    except RecursionError:
        raise UserError(f"{file}: nested deeper than {MAX_DEPTH} levels.") from None
    return documents[0] if len(documents) == 1 else documents


def checked(values: Any, origin: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise UserError(f'{origin}: a sample is an object of fields, such as {{"prompt": "..."}}.')
    try:
        check_extent(values, MAX_VALUES, MAX_DEPTH)
    except ValueError as error:
        raise UserError(f"{origin}: {error}.") from None
    return values
