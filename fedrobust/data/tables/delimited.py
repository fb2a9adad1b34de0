"""Finds the table in a text file: its separator, its header if it has one, and its rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv as arrow_csv

from fedrobust.data.tables.identifiers import is_named_as_key
from fedrobust.data.tables.names import listed, loose
from fedrobust.errors import InputError

SEPARATORS = ",;\t|"
LINES_SAMPLED = 200
MAX_COLUMNS = 20_000
MAX_FOOTER_LINES = 20
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_SPACED_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # as R's write.table gives
_FOOTNOTE = re.compile(
    r"\s*([#*(\[©`]|(source|note|total|average|mean|generated|exported)s?\b)", re.I
)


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


def read_delimited(
    content: bytes,
    wanted: Sequence[str],
    fallback: Sequence[str] = (),
    separators: str = SEPARATORS,
) -> Cells:
    """Read every cell of UTF-8 text as text. The header is the row with the `wanted` names.

    `fallback` names the columns of a file without a header, if it has that many.
    """
    lines = list(itertools.islice(_lines(content), LINES_SAMPLED))
    if lines and _SPACED_HEADER.fullmatch(lines[0]):
        separators = " "
    readings = {separator: _rows(lines, separator) for separator in separators}
    separator, first, has_header = _locate(readings, wanted, fallback)
    skip = first.last_line if has_header else first.first_line
    below = [row.cells for row in readings[separator] if row.first_line >= skip]
    if not below:
        raise InputError("it has a header and no rows")
    names = _over_every_cell(first.cells, below, separator, lines[skip].startswith('"'))
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{len(names):,} columns are over the limit of {MAX_COLUMNS:,}")
    if lines[first.first_line].count(f"{separator} ") >= len(first.cells) - 1:
        # Arrow sees a quote only straight after the separator.
        content = content.replace(f'{separator} "'.encode(), f'{separator}"'.encode())
    positions = [str(number + 1) for number in range(len(names))]
    table = _read_rows(content, separator, skip, positions)
    _require_closed_quotes(content, table, separator, skip)
    if not has_header:
        names = list(fallback) if len(fallback) == len(names) else positions
    return Cells(names, _data_rows(table, names).columns, has_header, separator)


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")


def _over_every_cell(
    header: list[str], below: list[list[str]], separator: str, quoted: bool
) -> list[str]:
    """Add the name that a header lacks: of R's row names, or after a closing separator."""
    longer = [cells for cells in below if len(cells) == len(header) + 1]
    if 2 * len(longer) <= len(below):
        return header
    if not any(cells[-1] for cells in longer):
        return [*header, ""]
    firsts, seconds = {cells[0] for cells in longer}, {cells[1] for cells in longer}
    row_names = len(firsts) == len(longer)
    if separator == "," and not quoted:
        # The extra cell may come from a decimal comma, in rows that start with an identifier.
        shifted = is_named_as_key(header[0]) and len(seconds) < len(longer)
        row_names = row_names and all(map(str.isdecimal, firsts)) and not shifted
    return ["", *header] if row_names else header


def _rows(lines: list[str], separator: str) -> list[_Row]:
    reader, rows, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 0
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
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
        width, count = widths.most_common(1)[0] if widths else (0, 0)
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
    above = [row for row in readings[separator] if row.last_line == rows[0].first_line]
    if not has_header and above and len(above[0].cells) == width - 1 > 1:
        unnamed = [row.cells[1:] for row in rows]
        if len({row.cells[0] for row in rows}) == len(rows) and _is_header(above[0].cells, unnamed):
            return separator, above[0], True  # over R's row names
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
        names = [top for top in numeric if top[:1].isalpha()]
        return 2 * len(names) >= len(numeric)
    return not any(_NUMBER.fullmatch(top) or (top and top in rest) for top, *rest in columns)


def _read_rows(content: bytes, separator: str, skip: int, names: list[str]) -> Any:
    ragged = []

    def judge(row: Any) -> str:
        if row.text.strip(f" \t`{separator}"):
            ragged.append(row)
        return "error" if len(ragged) > MAX_FOOTER_LINES else "skip"

    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=1 << 22, skip_rows=skip, column_names=names
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=judge
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        if len(ragged) <= MAX_FOOTER_LINES:
            raise
    if len(ragged) > MAX_FOOTER_LINES or (ragged and not _is_footer(ragged, content)):
        count, cause = ragged[0].actual_columns, "the file cut short"
        if count > len(names):
            cause = "a separator not in quotes, or a name missing from the header, as for row names"
        raise InputError(
            f"a row has {count} cells, not {len(names)}; is {cause}? "
            f"The row is: {ragged[0].text[:80]!r}"
        )
    return table


def _is_footer(ragged: list[Any], content: bytes) -> bool:
    """Whether these rows are notes below the table, and not a row of it that is cut short."""
    first = ragged[0].text.encode()
    start = content.rfind(first)
    lines = [line for line in content[start:].decode().splitlines() if line.strip(" \t`")]
    if start < 0 or lines != [row.text for row in ragged]:
        return False
    set_apart = content[max(start - 4, 0) : start].replace(b"\r\n", b"\n").endswith(b"\n\n")
    prose = ragged[0].actual_columns == 1 and content.endswith((b"\n", b"\r"))
    return set_apart or prose or bool(_FOOTNOTE.match(lines[0]))


def _require_closed_quotes(content: bytes, table: Any, separator: str, skip: int) -> None:
    """A stray quote makes one cell of the rows that follow it. Free text can look the same."""
    if b'"' not in content:
        return
    whole_row = rf"[\r\n]([^\r\n{separator}]*[{separator}]){{{min(table.num_columns - 1, 500)}}}"
    for column in table.columns:
        row = pc.index(pc.match_substring_regex(column, whole_row), True).as_py()
        if row < 0:
            continue
        cell = column[row].as_py()
        with suppress(csv.Error), _lines(content) as file:
            below_header = itertools.islice(file, skip, None)
            for _ in csv.reader(below_header, delimiter=separator, strict=True):
                pass  # a strict reader raises at a stray quote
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
        keep = pc.and_(filled, differs)
        if pc.all(keep).as_py():
            return table
    return table.filter(keep)
