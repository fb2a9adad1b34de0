"""A run's numbers, round by round."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedrobust._util.arrays import Arrays


class History:
    """Columns by name. A round that has no value for a column has NaN."""

    def __init__(self, saved: Arrays) -> None:
        self._columns: dict[str, list[Any]] = {
            name: array.tolist() for name, array in saved.items()
        }

    def __len__(self) -> int:
        return len(self["round"])

    def __getitem__(self, name: str) -> list[Any]:
        return self._columns.get(name, [])

    def append(self, row: Mapping[str, Any]) -> None:
        earlier = len(self)
        for name, value in row.items():
            if name not in self._columns and isinstance(value, int | float):
                self._columns[name] = [math.nan] * earlier
        for name, column in self._columns.items():
            column.append(row.get(name, math.nan))

    def arrays(self) -> Arrays:
        return {name: np.array(column) for name, column in self._columns.items()}
