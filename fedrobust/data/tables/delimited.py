"""Finds the table in a text file: its separator, its header if it has one, and its rows."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv as arrow_csv

from fedrobust.data.tables.names import listed, loose
from fedrobust.errors import InputError

SEPARATORS = ",;\t|"
LINES_SAMPLED = 200
MOST_COLUMNS = 20_000
NOT_UTF8 = "it is not UTF-8 text; save it as CSV UTF-8"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_TOTAL = r"^\s*(grand )?(total|totals|sum):?\s*$"


class Cells(NamedTuple):
    """Columns with their names. Without a header, the names are positions or were given."""

    names: list[str]
    columns: list[Any]
    has_header: bool = True
    separator: str = ""


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    last_line: int


def read_delimited(path: Path, wanted: Sequence[str], fallback: Sequence[str] = ()) -> Cells:
    """Read every cell as text. The header is the row with the `wanted` names.

    `fallback` names the columns of a file without a header, if it has that many.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(itertools.islice(file, LINES_SAMPLED))
    except UnicodeDecodeError:
        raise InputError(NOT_UTF8) from None
    readings = {separator: _rows(lines, separator) for separator in SEPARATORS}
    separator, first, has_header = _locate(readings, wanted, fallback)
    width = len(first.cells)
    if width > MOST_COLUMNS:
        raise InputError(f"{width:,} columns are over the limit of {MOST_COLUMNS:,}")
    positions = [str(number + 1) for number in range(width)]
    skip = first.last_line if has_header else first.first_line
    if not any(row.first_line >= skip for row in readings[separator]):
        raise InputError("it has a header and no rows")
    table = _read_rows(path, separator, skip, positions)
    _require_closed_quotes(path, table, separator, skip)
    if has_header:
        return Cells(first.cells, _data_rows(table, first.cells).columns, True, separator)
    names = list(fallback) if len(fallback) == width else positions
    return Cells(names, _data_rows(table, names).columns, False, separator)


def _rows(lines: list[str], separator: str) -> list[_Row]:
    reader, rows, line = csv.reader(lines, delimiter=separator), [], 0
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(_Row(stripped, line, reader.line_num))
            line = reader.line_num
    except csv.Error as error:
        raise InputError(f"line {line + 1} is not a row of a table: {error}") from error
    return rows


def _locate(
    readings: dict[str, list[_Row]], wanted: Sequence[str], fallback: Sequence[str]
) -> tuple[str, _Row, bool]:
    """Return the separator, the table's first row, and whether that is a header."""
    if not any(readings.values()):
        raise InputError("it is empty")
    named = [name for name in wanted if not name.isdecimal()]
    for separator, rows in readings.items():
        for row in rows:
            if named and len(row.cells) > 1 and {*map(loose, named)} <= {*map(loose, row.cells)}:
                return separator, row, True

    def usual_width(separator: str) -> tuple[bool, int, bool, int]:
        widths = Counter(len(row.cells) for row in readings[separator])
        ((width, count),) = widths.most_common(1) or [(0, 0)]
        # Decimal commas can split lines as evenly as the real separator does.
        return width > 1, count, separator != ",", width

    separator = max(readings, key=usual_width)
    width = usual_width(separator)[-1]
    rows = [row for row in readings[separator] if len(row.cells) == width]
    if width < 2:
        raise InputError("it has no columns separated by commas, semicolons or tabs")
    while len(rows) > 1 and sum(map(bool, rows[0].cells)) == 1:  # a title, padded to the width
        del rows[0]
    has_header = _is_header(rows[0].cells, [row.cells for row in rows[1:]])
    if named and not has_header and len(fallback) != width:
        raise InputError(
            f"it has no header with a column {named[0]!r}. Give columns by position, from 1; "
            f"its first row is: {listed(rows[0].cells)}"
        )
    return separator, rows[0], has_header


def _is_header(first: list[str], below: list[list[str]]) -> bool:
    if first in ([str(number + start) for number in range(len(first))] for start in (0, 1)):
        return True
    columns = list(zip(first, *below, strict=True))
    numeric = [top for top, *rest in columns if rest and all(map(_NUMBER.fullmatch, rest))]
    if numeric:
        return 2 * sum(not _NUMBER.fullmatch(top) and top[:1].isalpha() for top in numeric) >= len(
            numeric
        )
    return not any(_NUMBER.fullmatch(top) or (top and top in rest) for top, *rest in columns)


def _read_rows(path: Path, separator: str, skip: int, names: list[str]) -> Any:
    ragged = []

    def judge(row: Any) -> str:
        if row.text.strip(f" \t`{separator}"):
            ragged.append(row)
            return "error"
        return "skip"

    try:
        return arrow_csv.read_csv(
            path,
            arrow_csv.ReadOptions(
                use_threads=False, block_size=1 << 22, skip_rows=skip, column_names=names
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=judge
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if ragged:
            raise InputError(
                f"a row has {ragged[0].actual_columns} cells, not {len(names)}; is the file cut "
                f"short, or a separator not in quotes? The row is: {ragged[0].text[:80]!r}"
            ) from error
        raise InputError(NOT_UTF8 if "UTF8" in str(error) else str(error)) from error


def _require_closed_quotes(path: Path, table: Any, separator: str, skip: int) -> None:
    """A stray quote makes one cell of the rows that follow it. Free text can look the same."""
    whole_row = rf"[\r\n]([^\r\n{separator}]*[{separator}]){{{min(table.num_columns - 1, 500)}}}"
    for column in table.columns:
        if (row := pc.index(pc.match_substring_regex(column, whole_row), True).as_py()) < 0:
            continue
        cell = column[row].as_py()
        with suppress(csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
            deque(
                csv.reader(itertools.islice(file, skip, None), delimiter=separator, strict=True), 0
            )
            if cell[0] not in f"\r\n{separator}":  # which is what two ditto marks give
                continue
        raise InputError(f"row {row + 1} has a quote that is not closed, before {cell[:30]!r}")


def _data_rows(table: Any, header: list[str]) -> Any:
    """Leave out empty rows, and headers repeated where files were joined."""
    filled = differs = pa.scalar(False)
    for column, name in zip(table.columns, header, strict=True):
        cells = pc.utf8_trim(column, " \t\xa0\ufeff")
        filled = pc.or_(filled, pc.not_equal(cells, ""))
        differs = pc.or_(differs, pc.not_equal(cells, name))
        if pc.all(keep := pc.and_(filled, differs)).as_py():
            break
    else:
        table = table.filter(keep)
    for column in table.columns[:2]:
        totals = pc.match_substring_regex(column, _TOTAL, ignore_case=True)
        if len(column) > 1 and totals[-1].as_py() and pc.sum(totals).as_py() == 1:
            raise InputError(f"its last row is a {column[-1].as_py().strip()!r} row; delete it")
    return table
