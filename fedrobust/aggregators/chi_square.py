"""The worst mixture of users near the base weights, by `D = sum((p - base)^2 / base) / 2`.

Levy, Carmon, Duchi and Sidford, "Large-Scale Methods for Distributionally Robust Optimization".
"""

from dataclasses import dataclass

import numpy as np

from fedrobust._util.errors import require_positive
from fedrobust.aggregators.base import Cohort, LossRule, Vector
from fedrobust.minmax import project_simplex


@dataclass
class ChiSquarePenalty(LossRule):
    """Minimise the worst mixture of losses, less `penalty` times its χ² divergence.

    This is what `MinMax` tends to, without its memory.

    >>> cohort = Cohort(users=[0, 1], sizes=[5, 5], losses=[1, 2], round=1)
    >>> ChiSquarePenalty(1).weights(cohort)
    array([0.25, 0.75])
    """

    penalty: float = 0.3
    weighting: str = "size"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("penalty", self.penalty)

    def weigh(self, cohort: Cohort) -> Vector:
        shares, excess = cohort.shares(self.weighting), cohort.losses - cohort.losses.max()
        return project_simplex(shares * excess / self.penalty, shares)


@dataclass
class ChiSquareBall(LossRule):
    """Minimise the worst mixture of losses whose χ² divergence is at most `radius`.

    While all weights are positive, that is the mean plus `sqrt(2 * radius)` standard deviations.

    >>> cohort = Cohort(users=[0, 1], sizes=[5, 5], losses=[1, 2], round=1)
    >>> ChiSquareBall(0.125).weights(cohort)
    array([0.25, 0.75])
    """

    radius: float = 0.5
    weighting: str = "size"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("radius", self.radius)

    def weigh(self, cohort: Cohort) -> Vector:
        from scipy.optimize import brentq

        shares, gaps = cohort.shares(self.weighting), cohort.losses.max() - cohort.losses
        if not gaps.any():
            return shares
        gaps /= gaps.max()

        # The weights rise linearly from a threshold, which lies this deep below the worst loss.
        def mixture(log_depth: float) -> Vector:
            weights = shares * (1 - gaps / np.exp(log_depth)).clip(min=0)
            return weights / weights.sum()

        def excess(log_depth: float) -> float:
            return float(((mixture(log_depth) - shares) ** 2 / shares).sum() / 2 - self.radius)

        shallowest, deepest = np.log([gaps[gaps > 0].min() / 2, 2 + 2 / np.sqrt(self.radius)])
        if excess(shallowest) <= 0:
            return mixture(shallowest)
        return mixture(brentq(excess, shallowest, deepest))
