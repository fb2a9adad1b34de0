"""Joins the tables of several files, whose columns may come in any order."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedrobust._util.errors import reading
from fedrobust.data.tables.delimited import Cells
from fedrobust.data.tables.identifiers import is_unnamed
from fedrobust.data.tables.names import loose, position_of
from fedrobust.errors import InputError


def joined(tables: Sequence[Cells], paths: Sequence[Path], ignored: Sequence[str]) -> Cells:
    """Only `ignored` columns, and those without a name, may be missing from a file."""
    first = tables[0]
    if len(tables) == 1:
        return first
    holders: dict[str, tuple[str, Path]] = {}
    for table, path in zip(tables, paths, strict=True):
        for name in table.names:
            if not is_unnamed(name):
                holders.setdefault(loose(name), (name, path))
    known, optional = set(map(loose, first.names)), set(map(loose, ignored))
    names = [*first.names, *(name for key, (name, _) in holders.items() if key not in known)]

    def columns_of(table: Cells) -> list[Any]:
        if table.names == names:
            return table.columns
        present, columns = set(map(loose, table.names)), []
        for name in names:
            if loose(name) in present and not is_unnamed(name):
                columns.append(table.columns[position_of(name, table.names)])
            elif is_unnamed(name) or loose(name) in optional:
                columns.append(pa.chunked_array([pa.nulls(len(table.columns[0]), pa.string())]))
            else:
                raise InputError(
                    f"it has no column {name!r}, which {holders[loose(name)][1].name} has; add it, "
                    "list it in --ignore, or move the file out of the folder"
                )
        return columns

    aligned = []
    for table, path in zip(tables, paths, strict=True):
        with reading(path):
            aligned.append(columns_of(table))
    columns = [_concatenated(pieces) for pieces in zip(*aligned, strict=True)]
    separator = ";" if any(table.separator == ";" for table in tables) else first.separator
    return Cells(names, columns, first.has_header, separator)


def _concatenated(pieces: Sequence[Any]) -> Any:
    if len({piece.type for piece in pieces}) > 1:
        pieces = [piece.cast(pa.string()) for piece in pieces]
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks], pieces[0].type)
