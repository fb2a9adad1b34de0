"""Order statistics of each parameter's change. They resist corrupt users, not unusual ones.

Yin, Chen, Ramchandran and Bartlett, "Byzantine-Robust Distributed Learning: Towards Optimal
Statistical Rates".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedrobust.aggregators.base import Cohort, Updates, Vector
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.spectral import ROUNDING
from fedrobust.errors import require_between

NUMBERS_IN_CACHE = 1 << 16


@dataclass
class Median(FedAvg):
    """Move each parameter by the median of its users' changes.

    >>> updates, weights = np.array([[1.0], [2.0], [90.0]]), np.full(3, 1 / 3)
    >>> Median().combine(updates, weights, Cohort([0, 1, 2], [5, 5, 5], [], round=1))
    array([2.])
    """

    weighting: str = "equal"

    def combine(self, updates: Updates, weights: Vector, cohort: Cohort) -> Updates:
        def weight_of_lowest(share: Vector) -> Vector:
            # Where the halves meet between two users, each gives half.
            return ((share > 0.5 - ROUNDING) / 2) + ((share > 0.5 + ROUNDING) / 2)

        return _rank_average(updates, weights, weight_of_lowest)


@dataclass
class TrimmedMean(FedAvg):
    """Average each parameter's changes without the fraction `trim` at either end.

    The fraction is rounded down to a whole number of average users.

    >>> updates, weights = np.array([[-90.0], [1.0], [2.0], [90.0]]), np.full(4, 0.25)
    >>> TrimmedMean(trim=0.3).combine(updates, weights, Cohort(range(4), [5] * 4, [], round=1))
    array([1.5])
    """

    weighting: str = "equal"
    trim: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("trim", self.trim, 0, 0.499)

    def combine(self, updates: Updates, weights: Vector, cohort: Cohort) -> Updates:
        cut = math.floor(self.trim * len(weights) + ROUNDING) / len(weights)

        def weight_of_lowest(share: Vector) -> Vector:
            # The margin keeps rounding from letting in a sliver of a huge outlier.
            return ((share - cut - ROUNDING) / (1 - 2 * cut - 2 * ROUNDING)).clip(0, 1)

        return _rank_average(updates, weights, weight_of_lowest)


def _rank_average(
    updates: Updates, weights: Vector, weight_of_lowest: Callable[[Vector], Vector]
) -> Updates:
    """Average each column, giving its lowest share t of the weight `weight_of_lowest(t)`."""
    equal, parts = np.ptp(weights) == 0, []
    for block in np.array_split(updates, 1 + updates.size // NUMBERS_IN_CACHE, axis=1):
        columns = np.ascontiguousarray(block.T)
        # Sorting values is several times as fast as sorting their positions.
        ranked_weights = weights if equal else weights[columns.argsort()]
        factors = np.diff(weight_of_lowest(ranked_weights.cumsum(axis=-1)), prepend=0)
        parts.append(np.vecdot(np.sort(columns), factors.astype(updates.dtype)))
    return np.concatenate(parts)
