"""Finds a workbook's sheet and reads its cells."""

import csv
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fedrobust.data.columns import require_size
from fedrobust.data.tables.delimited import LINES_SAMPLED
from fedrobust.data.tables.folders import suffix_of
from fedrobust.data.tables.names import listed, loose
from fedrobust.data.tables.records import as_text
from fedrobust.data.tables.text import require_room
from fedrobust.errors import InputError


def sheet_as_csv(path: Path, wanted: Sequence[str], name: str | int | None) -> bytes:
    """As text, a sheet's titles, header and empty rows are found as in any other table."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_room(sum(part.file_size for part in archive.infolist()))
    try:
        with CalamineWorkbook.from_path(path) as book:
            merges = suffix_of(path) != ".ods"
            name = _sheet_name(book, wanted, name)
            sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
            require_size(sheet.height, 32 * sheet.height * sheet.width)
            rows = sheet.to_python(skip_empty_area=False)
            merged = sheet.merged_cell_ranges if merges else None
    except CalamineError as error:
        raise InputError(f"it is not a whole workbook without a password: {error}") from None
    for (top, left), (bottom, _) in merged or []:  # a site's name may span all its rows
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    first_column = sheet.start[1] if sheet.start else 0
    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row[first_column:]) for row in rows)
    return text.getvalue().encode()


def _sheet_name(book: CalamineWorkbook, wanted: Sequence[str], name: str | int | None) -> str:
    """Without a name, take the one visible sheet that has the wanted columns."""
    names = book.sheet_names
    if name is not None:
        by_position = {str(number): it for number, it in enumerate(names, 1)}
        known = by_position | {loose(it): it for it in names} | {it: it for it in names}
        if found := known.get(str(name)) or known.get(loose(str(name))):
            return found
        raise InputError(f"it has no sheet {name!r}; its sheets are: {listed(names)}")
    tops = {
        it.name: book.get_sheet_by_name(it.name, load_merged_cells=False).to_python(
            nrows=LINES_SAMPLED
        )
        for it in book.sheets_metadata
        if it.typ == SheetTypeEnum.WorkSheet and it.visible == SheetVisibleEnum.Visible
    }
    filled = [it for it, rows in tops.items() if rows]
    columns = {loose(column) for column in wanted if not column.isdecimal()}
    fitting = [
        it
        for it in filled
        if any(columns <= {loose(str(cell)) for cell in row} for row in tops[it])
    ]
    choices = fitting or filled
    if len(choices) > 1:
        raise InputError(f"name one of its sheets with --sheet: {listed(choices)}")
    if not choices:
        raise InputError("it is empty")
    return choices[0]
