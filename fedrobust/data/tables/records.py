"""Tables of typed cells: data frames, columns by name, lists of dicts, and JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from fedrobust.data.columns import MISSING_TEXTS
from fedrobust.data.tables.delimited import Cells
from fedrobust.errors import InputError


def cells_in_memory(raw: Any) -> Cells:
    """Read a data frame, an Arrow table, columns by name, or a list of dicts."""
    if isinstance(raw, np.ndarray) and raw.dtype.names:
        raw = {name: raw[name] for name in raw.dtype.names}
    if isinstance(raw, Mapping) and any(hasattr(it, "iterrows") for it in raw.values()):
        raise InputError("it is several data frames; join them in one, with a column of users")
    if isinstance(raw, Mapping) and all(np.ndim(value) == 0 for value in raw.values()):
        raw = [raw]
    if isinstance(raw, list | tuple) and all(isinstance(row, Mapping) for row in raw):
        keys = dict.fromkeys(key for row in raw for key in row)
        raw = {key: [row.get(key) for row in raw] for key in keys}
    if isinstance(raw, pa.Table):
        return Cells(raw.column_names, raw.columns)
    if not (isinstance(raw, Mapping) or hasattr(raw, "iterrows")):
        raise InputError("expected a file, a data frame, columns by name, or a list of dicts")
    if not len(raw):
        raise InputError("it has no rows")
    named = list(raw.items())
    if hasattr(raw, "iterrows"):  # a frame's index may hold the user
        levels = [name for name in raw.index.names if name is not None and name not in raw]
        named += [(name, raw.index.get_level_values(name)) for name in levels]
    columns = [pa.chunked_array([_column(cells)]) for _, cells in named]
    if len({len(column) for column in columns}) != 1:
        raise InputError("its columns are not all of one length")
    return Cells([str(name).strip() for name, _ in named], columns)


def _column(cells: Any) -> Any:
    try:
        column = pa.array(cells, from_pandas=True)
        values = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if not isinstance(values, pa.BaseExtensionType) and not pa.types.is_duration(values):
            return column
    except (pa.ArrowException, OverflowError):  # numbers with a "?" among them
        pass
    return pa.array([as_text(cell) for cell in cells], pa.string())


def as_text(cell: Any) -> str:
    if isinstance(cell, timedelta):
        sign = "-" if cell < timedelta(0) else ""
        minutes, seconds = divmod(abs(cell).total_seconds(), 60)
        return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    if isinstance(cell, str):
        return cell
    text = str(cell)
    if isinstance(cell, float):
        # With a fourth decimal, 1.234 cannot pass for thousands.
        text = f"{text}0" if re.search(r"\.\d{3}$", text) else text.removesuffix(".0")
    return "" if text in MISSING_TEXTS else text


def json_records(text: str) -> list[dict[str, Any]]:
    """Read JSON objects that follow one another, on lines of their own or in an array."""
    between, decoder = re.compile(r"(?:[\s,]+|(?://|```)[^\r\n]*)*"), json.JSONDecoder()
    records, position = [], 0
    while (gap := between.match(text, position)) and gap.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno} is not JSON: {error.msg}; correct it") from None
        except RecursionError:
            raise InputError("its JSON is nested too deeply for a table") from None
        records += value if isinstance(value, list) else [value]
    if not records:
        raise InputError("it is empty")
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f'record {number} is not an object such as {{"column": 1}}')
    return [dict(_flattened(it)) if dict in map(type, it.values()) else it for it in records]


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
