"""Reads a table as a federation, and new rows for a model that was trained on one."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from fedrobust.data.federation import (
    TASKS,
    Federation,
    Indices,
    group_by_user,
    numbered_groups,
    require_size,
)
from fedrobust.data.schema import Schema
from fedrobust.data.tables.delimited import Cells, read_delimited
from fedrobust.data.tables.encoding import describe_column, encode, read_target
from fedrobust.data.tables.names import listed, position_of
from fedrobust.data.tables.values import Values
from fedrobust.errors import InputError, reading, require_choice
from fedrobust.terminal import notices

MEMORY_PER_BYTE_OF_TEXT = 8


class Layout(NamedTuple):
    """What a user says about a table. Columns are names, or positions counted from 1."""

    user_column: str | int | None = None
    target: str | int | None = None
    task: str | None = None
    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    sensitive: str | int | None = None
    decimal: str | None = None


def read_table(
    paths: Sequence[Path], name: str, layout: Layout, header: Sequence[str] = ()
) -> Federation:
    """Read files with the same columns. Without a user column, all rows are one user's."""
    if layout.task:
        require_choice("task", layout.task, TASKS)
    if layout.decimal:
        require_choice("decimal", layout.decimal, (".", ","))
    wanted = [str(column).strip() for column in layout[:2] if column is not None]
    parts = []
    for path in paths:
        with reading(path):
            parts.append(_read_cells(path, wanted, header))
    joined = [
        pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks], pieces[0].type)
        for pieces in zip(*(part.columns for part in parts), strict=True)
    ]
    with reading(paths[0]):
        return _federation(parts[0]._replace(columns=joined), name, layout)


def new_rows(raw: Any, schema: Schema) -> NDArray[np.float32]:
    """Encode a file, a data frame, columns by name or a list of dicts."""
    names = [column.name for column in schema.columns]
    with reading(raw if isinstance(raw, str | PathLike) else "the rows"):
        if isinstance(raw, str | PathLike):
            cells = _read_cells(Path(raw), names, schema.header)
        else:
            cells = _cells_in_memory(raw)
        values = [Values(name, cells.columns[position_of(name, cells.names)]) for name in names]
        rows = np.arange(len(cells.columns[0]))
        return encode(
            schema.columns, values, _decimal_mark(values, cells.separator, schema.decimal), rows
        )


def _read_cells(path: Path, wanted: Sequence[str], header: Sequence[str]) -> Cells:
    if path.suffix.lower() == ".parquet":
        with parquet.ParquetFile(path) as file:
            rows = file.metadata.num_rows
            require_size(rows, 4 * rows * file.metadata.num_columns)
            table = file.read()
        return Cells(table.column_names, table.columns)
    limit = psutil.virtual_memory().total // MEMORY_PER_BYTE_OF_TEXT
    if (size := path.stat().st_size) > limit:
        raise InputError(
            f"{size / 1e9:,.1f} GB of text is over the limit of {limit / 1e9:,.1f} GB, "
            "an eighth of this machine's memory; use parquet"
        )
    return read_delimited(path, wanted, header)


def _cells_in_memory(raw: Any) -> Cells:
    if isinstance(raw, Mapping) and all(np.ndim(value) == 0 for value in raw.values()):
        raw = [raw]
    if isinstance(raw, list | tuple) and all(isinstance(row, Mapping) for row in raw):
        raw = {key: [row.get(key) for row in raw] for key in {key for row in raw for key in row}}
    if isinstance(raw, pa.Table):
        return Cells(raw.column_names, raw.columns)
    if not hasattr(raw, "keys") or not len(raw):
        raise InputError("expected a file, a data frame, columns by name, or a list of dicts")
    columns = []
    for key in raw:
        try:
            columns.append(pa.array(raw[key], from_pandas=True))
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers with a "?" among them
            columns.append(pa.array([None if cell is None else str(cell) for cell in raw[key]]))
    return Cells([str(key) for key in raw], [pa.chunked_array([column]) for column in columns])


class _Roles(NamedTuple):
    """Columns by position."""

    user: int | None
    target: int
    sensitive: int | None
    inputs: list[int]
    categorical: set[int]


def _roles(names: list[str], layout: Layout) -> _Roles:
    def positions(columns: Sequence[str | int] | str) -> set[int]:
        return {
            position_of(it, names) for it in ([columns] if isinstance(columns, str) else columns)
        }

    given = layout.user_column, layout.target, layout.sensitive
    user, target, sensitive = (None if it is None else position_of(it, names) for it in given)
    if target is None:
        raise InputError(f"say what to predict with --target; its columns are: {listed(names)}")
    if user == target:
        raise InputError(f"column {names[target]!r} cannot be both the user and the target")
    left_out = {user, target, sensitive} | positions(layout.ignore)
    inputs = [
        position_of(name, names)  # which refuses a name that two columns have
        for index, name in enumerate(names)
        # A column with no name is an index or a stray separator.
        if index not in left_out and name and not name.startswith(("Unnamed: ", "__index"))
    ]
    if not inputs:
        raise InputError("it has no columns besides the user and the target")
    return _Roles(user, target, sensitive, inputs, positions(layout.categorical))


def _federation(cells: Cells, name: str, layout: Layout) -> Federation:
    names, roles = cells.names, _roles(cells.names, layout)

    usable = Values(names[roles.target], cells.columns[roles.target]).is_given
    if roles.user is not None:
        usable &= Values(names[roles.user], cells.columns[roles.user]).is_filled
    if not usable.any():
        raise InputError("no row has both a user and a target")

    def column(index: int) -> Values:
        # Other rows, such as one of units, must not decide how a column is read.
        return Values(names[index], cells.columns[index], None if usable.all() else usable)

    values, target = [column(index) for index in roles.inputs], column(roles.target)
    mark = layout.decimal or _decimal_mark([*values, target], cells.separator)
    task = layout.task or ("classification" if roles.target in roles.categorical else None)
    labels, classes = read_target(target, mark, task)

    ids, owners = np.array([name]), np.zeros(len(labels), np.int64)
    if roles.user is not None:
        ids, owners = _owners(column(roles.user))
    kept = np.flatnonzero(~np.isnan(labels))
    present, offsets, order = group_by_user(owners[kept])
    rows, groups = kept[order], None
    if roles.sensitive is not None:
        attribute = column(roles.sensitive)
        groups = numbered_groups(np.array(attribute.words)[attribute.codes[rows]], len(rows))
    described = zip(values, roles.inputs, strict=True)
    columns = tuple(describe_column(it, mark, at in roles.categorical) for it, at in described)
    schema = Schema(columns, classes, () if cells.has_header else tuple(names), mark)
    features = encode(columns, values, mark, rows)

    if roles.user is not None:
        notices.print(
            f"Users from column {names[roles.user]} ({', '.join(ids[present][:3])}); target from "
            f"column {target.name} ({', '.join(map(str, classes[:3])) or 'amounts'})"
        )
    if left_out := len(usable) - len(rows):
        notices.print(f"Left out {left_out:,} rows that have no user or no target", style="yellow")
    typed = labels[rows].astype(np.int64 if classes else np.float32)
    return Federation(features, typed, ids[present], offsets, name, schema, groups)


def _owners(users: Values) -> tuple[NDArray[np.str_], Indices]:
    """Return the sorted ids, which stay text, and each row's position among them."""
    ids, places = np.unique(users.texts(), return_inverse=True)
    folded, first, counts = np.unique(np.strings.lower(ids), return_index=True, return_counts=True)
    if len(folded) < len(ids):
        example = str(ids[first[counts.argmax()]])
        notices.print(
            f"Ids such as {example!r} differ only in case, and stay apart", style="yellow"
        )
    return ids, places[users.codes]


def _decimal_mark(
    columns: Sequence[Values], separator: str, usual: str | None = None
) -> str | None:
    """Go by the columns that only one mark fits. Without any, a point is usual beside commas."""
    evident = {min(marks) for column in columns if len(marks := column.decimal_marks) == 1}
    if evident:
        return evident.pop() if len(evident) == 1 else None
    doubtful = separator == ";" or any(column.has_commas for column in columns)
    return usual or (None if doubtful else ".")
