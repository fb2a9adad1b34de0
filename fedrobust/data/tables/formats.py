"""Reads the cells of a table's file, whatever its form."""

from collections.abc import Sequence
from pathlib import Path

from pyarrow import parquet

from fedrobust.data.columns import require_size
from fedrobust.data.tables.delimited import Cells, read_delimited
from fedrobust.data.tables.folders import RECORDS, WORKBOOKS, suffix_of
from fedrobust.data.tables.records import cells_in_memory, json_records
from fedrobust.data.tables.text import WESTERN, read_text
from fedrobust.data.tables.workbooks import sheet_as_csv
from fedrobust.errors import InputError


def read_cells(
    path: Path,
    wanted: Sequence[str],
    header: Sequence[str] = (),
    encoding: str | None = None,
    sheet: str | int | None = None,
    code_page: str = WESTERN,
) -> Cells:
    """Read a file whose header has the `wanted` names. `header` stands in where it has none."""
    suffix = suffix_of(path)
    if suffix in WORKBOOKS:
        return read_delimited(sheet_as_csv(path, wanted, sheet), wanted, header, ",")
    if sheet is not None:
        raise InputError("it is not a workbook, so it takes no sheet")
    if suffix == ".parquet":
        with parquet.ParquetFile(path) as file:
            rows = file.metadata.num_rows
            require_size(rows, 4 * rows * file.metadata.num_columns)
            return cells_in_memory(file.read())
    text = read_text(path, encoding, code_page)
    if suffix in RECORDS:
        return cells_in_memory(json_records(text))
    return read_delimited(text.encode(), wanted, header)
