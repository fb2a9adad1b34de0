"""Averages that weigh each value of a column by its rank."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.devices import is_on_device, library_of

Array = NDArray[Any]
# A cumulative sum of shares is off by about this much.
ROUNDING = 1e-12
NUMBERS_IN_CACHE = 1 << 16
NUMBERS_PER_SORT = 1 << 25  # on a GPU


def rank_average(rows: Array, weights: Array, weight_of_lowest: Callable[[Array], Array]) -> Array:
    """Average each column, giving its lowest share t of the weight `weight_of_lowest(t)`."""
    if is_on_device(rows):
        return _on_device(rows, weights, weight_of_lowest)
    equal, parts = np.ptp(weights) == 0, []
    for block in np.array_split(rows, 1 + rows.size // NUMBERS_IN_CACHE, axis=1):
        columns = np.ascontiguousarray(block.T)
        # Sorting values is several times as fast as sorting their positions.
        ranked_weights = weights if equal else weights[columns.argsort()]
        factors = np.diff(weight_of_lowest(ranked_weights.cumsum(axis=-1)), prepend=0)
        parts.append(np.vecdot(np.sort(columns), factors.astype(rows.dtype)))
    return np.concatenate(parts)


def _on_device(rows: Any, weights: Array, weight_of_lowest: Callable[[Any], Any]) -> Any:
    shares, parts = rows.new_tensor(weights, dtype=library_of(rows).float64), []
    for block in rows.split(1 + NUMBERS_PER_SORT // len(rows), dim=1):
        ranked, positions = block.sort(dim=0)
        ranked_shares = shares[:, None] if np.ptp(weights) == 0 else shares[positions]
        lowest = weight_of_lowest(ranked_shares.cumsum(dim=0))
        factors = lowest.diff(dim=0, prepend=lowest.new_zeros(1, lowest.shape[1]))
        parts.append((ranked * factors.to(rows.dtype)).sum(dim=0))
    return library_of(rows).cat(parts)


def weighted_median(rows: Array, weights: Array) -> Array:
    def weight_of_lowest(share: Array) -> Array:
        # Where the halves meet between two users, each gives half.
        return ((share > 0.5 - ROUNDING) / 2) + ((share > 0.5 + ROUNDING) / 2)

    return rank_average(rows, weights, weight_of_lowest)
