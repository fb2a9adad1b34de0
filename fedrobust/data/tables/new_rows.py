"""Encodes new rows for a model that was trained on a table."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import reading
from fedrobust.data.schema import Schema
from fedrobust.data.tables.delimited import Cells
from fedrobust.data.tables.encoding import encode
from fedrobust.data.tables.folders import table_files
from fedrobust.data.tables.formats import read_cells
from fedrobust.data.tables.names import position_of
from fedrobust.data.tables.records import cells_in_memory
from fedrobust.data.tables.summaries import label_columns, summary_rows
from fedrobust.data.tables.text import WESTERN
from fedrobust.data.tables.values import Values, decimal_mark
from fedrobust.errors import InputError


def new_rows(raw: Any, schema: Schema) -> NDArray[np.float32]:
    """Encode a file, a folder's files by name, a data frame, columns by name or a list of dicts."""
    if not isinstance(raw, str | PathLike):
        with reading("the rows"):
            return _encoded(cells_in_memory(raw), schema)
    source = Path(raw).expanduser()
    paths = table_files(source) if source.is_dir() else [source]
    if not paths:
        raise InputError(f"{source} holds no tables")
    names = [column.name for column in schema.columns]
    features = []
    for path in paths:
        with reading(path):
            cells = read_cells(path, names, schema.header, code_page=schema.encoding or WESTERN)
            _require_no_total(cells)
            features.append(_encoded(cells, schema))
    return np.concatenate(features)


def _encoded(cells: Cells, schema: Schema) -> NDArray[np.float32]:
    values = [
        Values(column.name, cells.columns[position_of(column.name, cells.names)])
        for column in schema.columns
    ]
    mark = decimal_mark(values, cells.separator, schema.decimal)
    return encode(schema.columns, values, mark, np.arange(len(cells.columns[0])))


def _require_no_total(cells: Cells) -> None:
    """Answers go by position, so no row is left out."""
    count = len(cells.columns[0])
    for column in label_columns(cells) if count > 1 else ():
        label = column.text_in(count - 1)
        found = summary_rows([column], None, np.ones(count, bool), np.array([count]))
        if found[-1] and "total" in label.lower():
            raise InputError(f"its last row is a {label!r} row; delete it")
