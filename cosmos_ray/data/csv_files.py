"""Rows from CSV files, whatever their separator and however many lines precede their header."""

import csv
import itertools

from cosmos_ray.config.data import DataSettings
from cosmos_ray.data import text
from cosmos_ray.data.columns import names_a_layout
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import column_key
from cosmos_ray.storage import Place

MAX_LINES_BEFORE_HEADER = 20


def read_csv(path: Place, settings: DataSettings) -> text.Records:
    csv.field_size_limit(text.MAX_ROW_CHARACTERS)
    lines = text.lines(path, settings.encoding)
    head = list(itertools.islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    start, delimiter, header = _find_header(path, head, settings)
    names = [column_key(name) for name in header if name]
    if len(set(names)) < len(names):
        raise UserError(f"{path}, line {start}: two columns have one name: {', '.join(header)}.")
    body = itertools.chain(head[start:], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        origin = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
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


def _find_header(
    path: Place, head: list[str], settings: DataSettings
) -> tuple[int, str, list[str]]:
    """The first line that names a layout's column, and the separator that splits it most."""
    usual = "\t" if text.suffix_of(path) == ".tsv" else ","
    readings = [
        (number, delimiter, _cells(line, delimiter))
        for number, line in enumerate(head, 1)
        if line.strip(" \t\n,;|") and not line.startswith("sep=")
        for delimiter in (usual, ",", ";", "\t", "|")
    ]
    fitting = [reading for reading in readings if names_a_layout(reading[2], settings)]
    if settings.transform and not fitting:  # the columns are the user's own
        fitting = readings
    if not fitting:
        first = next((line.strip() for line in head if line.strip()), "")
        raise UserError(
            f"{path}: no header with the column {settings.prompt_column!r} or one of another "
            f"layout; the file starts with {first[:200]!r}. Set data.prompt_column."
        )
    return min(fitting, key=lambda reading: (reading[0], -len(reading[2])))


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
