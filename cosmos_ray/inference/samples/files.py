"""Read sample files: JSON or YAML with one sample or a list of them, and JSONL."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from cosmos_ray.config.extent import check_extent
from cosmos_ray.data.json_files import parse_json
from cosmos_ray.data.text import read_text, suffix_of
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, locate, matching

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
            yield f"{file}, line {number}", parse_json(line, f"{file}, line {number}")


def _json(text: str, file: Place) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return parse_json(text, f"{file}, line {getattr(error, 'lineno', 1)}")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read the ratio 16:9 as the number 969, and a date as no text."""

    def number_or_ratio(self, node: yaml.ScalarNode) -> int | str:
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number_or_ratio)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _yaml(text: str, file: Place) -> Any:
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from None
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
