"""CSV files in which users' text stays text."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedrobust._util.arrays import Arrays
from fedrobust._util.files import atomic_write

# A spreadsheet runs a cell that starts with one of these as a formula. The quote is among them so
# that the escape can be undone.
_ESCAPED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write_csv(path: Path, tables: Iterable[Arrays]) -> None:
    """Write tables with the same columns one below the other. NaN is an empty cell."""
    with atomic_write(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for index, columns in enumerate(tables):
            if not index:
                writer.writerow(columns)
            writer.writerows(zip(*map(_cells, columns.values()), strict=True))


def unescaped(cell: str) -> str:
    return cell.removeprefix("'")


def _cells(column: Any) -> list[Any]:
    if column.dtype.kind == "U":
        return [
            f"'{cell}" if cell.startswith(_ESCAPED_STARTS) else cell for cell in column.tolist()
        ]
    return [cell if cell == cell else "" for cell in column.tolist()]
