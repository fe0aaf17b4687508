"""Rows from CSV files, whatever their separator and however many lines precede their header."""

import csv
import itertools
import re

from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.columns import Names, Records, Row, layout_columns, names_a_layout
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import column_key
from cosmos_ray.storage import Place, text

MAX_LINES_BEFORE_HEADER = 20
_FILLER = re.compile(r":?-{3,}:?|```|")  # Markdown's rule under a header, and its fence
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_csv(path: Place, settings: DataSettings) -> Records:
    csv.field_size_limit(text.MAX_ROW_CHARACTERS)
    lines = text.lines(path, settings.encoding)
    head = list(itertools.islice(lines, MAX_LINES_BEFORE_HEADER + 1))
    start, delimiter, header = _find_header(path, head, settings)
    keys = _keys(header, f"{path}, line {start}")
    answers = Names(settings).response
    known = layout_columns(settings) | set(map(column_key, answers))
    # A line such as "Input,Output" may only group the columns of the real header below it.
    telling = layout_columns(settings) - {"input"}
    may_be_groups = keys.isdisjoint(telling)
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
        if all(map(_FILLER.fullmatch, cells)):
            continue
        if may_be_groups or max(map(len, cells)) <= 2 * max(map(len, header)):  # spares long rows
            named = {column_key(cell) for cell in cells if cell}
            # Joined files repeat their header.
            if named == keys or (may_be_groups and len(named & known) > 1 and named & telling):
                header, keys, may_be_groups = cells, _keys(cells, origin), False
                continue
        _check_width(cells, header, delimiter, origin)
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        if delimiter == ";" and not settings.replies:
            _check_answer(Row(row).get(*answers), origin)
        may_be_groups = False
        yield origin, row


def _keys(header: list[str], origin: str) -> set[str]:
    names = [column_key(name) for name in header if name]
    if len(set(names)) < len(names):
        raise UserError(f"{origin}: two columns have one name: {', '.join(header)}.")
    return set(names)


def _check_width(cells: list[str], header: list[str], delimiter: str, origin: str) -> None:
    if any(cells[len(header) :]):
        raise UserError(
            f"{origin}: {len(cells)} cells under {len(header)} columns. Put quotes around "
            f"cells that contain {delimiter!r}."
        )
    if len(cells) == 1 and any(header[1:]):
        raise UserError(
            f"{origin}: {cells[0]!r:.80} is one cell under {len(header)} columns. Put quotes "
            f"around a cell of several lines, end a row with {delimiter!r}, or remove the line."
        )


def _check_answer(answer: str | None, origin: str) -> None:
    """Spreadsheets write semicolons where the comma is the decimal sign."""
    if answer and _THOUSANDS_OR_DECIMALS.fullmatch(answer):
        whole, decimal = re.sub("[.,]", "", answer), answer.replace(",", ".")
        raise UserError(
            f"{origin}: between semicolons, {answer} may mean {whole} or {decimal}. Write "
            f"{whole} or {decimal}0, or save the file with commas between its cells."
        )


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
