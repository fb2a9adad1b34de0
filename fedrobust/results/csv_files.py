"""CSV files in which users' text stays text."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedrobust._util.arrays import Arrays
from fedrobust._util.files import atomic_write

# A spreadsheet runs a cell that starts with one of these as a formula. The quote is among them so
# that the escape can be undone.
_ESCAPED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write_csv(path: Path, tables: Sequence[Arrays]) -> None:
    """Write tables one below the other. NaN, or a column that a table lacks, is an empty cell."""
    names = list(dict.fromkeys(name for columns in tables for name in columns))
    with atomic_write(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(names)
        for columns in tables:
            empty = [""] * len(next(iter(columns.values())))
            cells = (_cells(columns[name]) if name in columns else empty for name in names)
            writer.writerows(zip(*cells, strict=True))


def unescaped(cell: str) -> str:
    return cell.removeprefix("'")


def _cells(column: Any) -> list[Any]:
    if column.dtype.kind == "U":
        return [
            f"'{cell}" if cell.startswith(_ESCAPED_STARTS) else cell for cell in column.tolist()
        ]
    return [cell if cell == cell else "" for cell in column.tolist()]
