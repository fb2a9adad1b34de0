"""Order statistics of each parameter's change. They resist corrupt users, not unusual ones.

Yin, Chen, Ramchandran and Bartlett, "Byzantine-Robust Distributed Learning: Towards Optimal
Statistical Rates".
"""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fedrobust._util.errors import require_between
from fedrobust.aggregators.base import Cohort, Population, Updates, Vector
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.ranks import ROUNDING, rank_average, weighted_median

MIN_USERS_TO_TRIM = 3


@dataclass
class Median(FedAvg):
    """Move each parameter by the median of its users' changes.

    >>> import numpy as np
    >>> updates, weights = np.array([[1.0], [2.0], [90.0]]), np.full(3, 1 / 3)
    >>> Median().combine(updates, weights, Cohort([0, 1, 2], [5, 5, 5], [], round=1))
    array([2.])
    """

    weighting: str = "equal"

    def combine(self, updates: Updates, weights: Vector, cohort: Cohort) -> Updates:
        return weighted_median(updates, weights)


@dataclass
class TrimmedMean(FedAvg):
    """Average each parameter's changes without the fraction `trim` at either end.

    The fraction is rounded down to a whole number of average users. In a run it is at least one
    user, unless `trim` is 0.

    >>> import numpy as np
    >>> updates, weights = np.array([[-90.0], [1.0], [2.0], [90.0]]), np.full(4, 0.25)
    >>> TrimmedMean(trim=0.3).combine(updates, weights, Cohort(range(4), [5] * 4, [], round=1))
    array([1.5])
    """

    weighting: str = "equal"
    trim: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("trim", self.trim, 0, 0.499)

    def setup(self, population: Population) -> None:
        # In the state, so that a run which began without this minimum resumes without it.
        self.state.setdefault("fewest_trimmed", 1)

    def combine(self, updates: Updates, weights: Vector, cohort: Cohort) -> Updates:
        if self.trim and not self._users_trimmed(len(weights)):
            self.state["untrimmed_cohort"] = len(weights)
        return self._trimmed_mean(updates, weights)

    def combine_buffers(self, changes: Vector, weights: Vector, cohort: Cohort) -> Vector:
        return self._trimmed_mean(changes, weights)

    def caveat(self) -> str | None:
        if users := self.state.get("untrimmed_cohort"):
            return f"trimmed nobody in a round in which only {users} trained; use a larger cohort"
        return None

    def _users_trimmed(self, users: int) -> int:
        can_trim = self.trim > 0 and users >= MIN_USERS_TO_TRIM
        minimum = self.state.get("fewest_trimmed", 0) if can_trim else 0
        return max(math.floor(self.trim * users + ROUNDING), minimum)

    def _trimmed_mean(self, rows: NDArray[Any], weights: Vector) -> NDArray[Any]:
        cut = self._users_trimmed(len(weights)) / len(weights)

        def weight_of_lowest(share: Vector) -> Vector:
            # The margin keeps rounding from letting in a sliver of a huge outlier.
            return ((share - cut - ROUNDING) / (1 - 2 * cut - 2 * ROUNDING)).clip(0, 1)

        return rank_average(rows, weights, weight_of_lowest)
