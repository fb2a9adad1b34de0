"""Averages that weigh each value of a column by its rank."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# A cumulative sum of shares is off by about this much.
ROUNDING = 1e-12
NUMBERS_IN_CACHE = 1 << 16


def rank_average(rows: Array, weights: Array, weight_of_lowest: Callable[[Array], Array]) -> Array:
    """Average each column, giving its lowest share t of the weight `weight_of_lowest(t)`."""
    equal, parts = np.ptp(weights) == 0, []
    for block in np.array_split(rows, 1 + rows.size // NUMBERS_IN_CACHE, axis=1):
        columns = np.ascontiguousarray(block.T)
        # Sorting values is several times as fast as sorting their positions.
        ranked_weights = weights if equal else weights[columns.argsort()]
        factors = np.diff(weight_of_lowest(ranked_weights.cumsum(axis=-1)), prepend=0)
        parts.append(np.vecdot(np.sort(columns), factors.astype(rows.dtype)))
    return np.concatenate(parts)


def weighted_median(rows: Array, weights: Array) -> Array:
    def weight_of_lowest(share: Array) -> Array:
        # Where the halves meet between two users, each gives half.
        return ((share > 0.5 - ROUNDING) / 2) + ((share > 0.5 + ROUNDING) / 2)

    return rank_average(rows, weights, weight_of_lowest)
