"""Spectral risks: a user's weight depends on the rank of their loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrobust._util.errors import require_between, require_positive
from fedrobust.aggregators.base import Cohort, LossRule, Vector
from fedrobust.aggregators.ranks import ROUNDING


def spectral_weights(
    losses: Vector, shares: Vector, weight_of_worst: Callable[[Vector], Vector], smoothing: float
) -> Vector:
    """Maximise `p @ losses - smoothing / 2 * sum((p - shares)^2 / shares)`.

    Any set of users with a share t of the population may have at most `weight_of_worst(t)`, which
    must be concave and rise from 0 to 1. Tied users split their weight by share.
    """
    negated, level = np.unique(-losses, return_inverse=True)
    mass: Any = np.bincount(level, shares)
    weights = np.diff(weight_of_worst(mass.cumsum().clip(max=1)), prepend=0)
    density = np.where(weights > ROUNDING * mass.max(), weights, 0) / mass
    if smoothing:
        density = _smoothed(density, mass, np.diff(negated) / smoothing)
    return shares * density[level]


def _smoothed(density: Vector, mass: Vector, gaps: Vector) -> Vector:
    """Pool adjacent levels wherever the density falls by more than the scaled loss does."""
    from scipy.optimize import isotonic_regression

    # A wider gap pools nothing, and would drown the densities in rounding.
    heights = -np.r_[0, gaps.clip(max=2 * density.max()).cumsum()]
    edges = isotonic_regression(heights - density, weights=mass, increasing=False).blocks
    starts, lengths = edges[:-1], np.diff(edges)
    heights -= np.repeat(heights[starts], lengths)
    lift = np.add.reduceat(mass * (density - heights), starts) / np.add.reduceat(mass, starts)
    return (heights + np.repeat(lift, lengths)).clip(min=0)


@dataclass
class Extremile(LossRule):
    """Minimise the expected worst loss among `power` users drawn at random.

    The best-served share u of the population gets a weight of `u ** power`; 1 is FedAvg.

    Mehta, Roulet, Pillutla, Liu and Harchaoui, "Stochastic Optimization for Spectral Risk
    Measures".

    >>> Extremile(2).weights(Cohort(users=[0, 1], sizes=[5, 5], losses=[1, 2], round=1))
    array([0.25, 0.75])
    """

    power: float = 2.0
    smoothing: float = 0.0
    weighting: str = "size"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("power", self.power, 1)
        require_between("smoothing", self.smoothing, 0)

    def weigh(self, cohort: Cohort) -> Vector:
        shares = cohort.shares(self.weighting)
        return spectral_weights(
            cohort.losses, shares, lambda worst: 1 - (1 - worst) ** self.power, self.smoothing
        )


@dataclass
class ExponentialSpectral(LossRule):
    """Weigh the user at quantile u of the losses in proportion to `exp(rate * u)`.

    The exponential spectral risk of the same paper as `Extremile`.

    >>> cohort = Cohort(users=[0, 1], sizes=[5, 5], losses=[1, 2], round=1)
    >>> ExponentialSpectral(rate=np.log(9)).weights(cohort)
    array([0.25, 0.75])
    """

    rate: float = 2.0
    smoothing: float = 0.0
    weighting: str = "size"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("rate", self.rate)
        require_between("smoothing", self.smoothing, 0)

    def weigh(self, cohort: Cohort) -> Vector:
        def weight_of_worst(share: Vector) -> Vector:
            return np.expm1(-self.rate * share) / np.expm1(-self.rate)

        shares = cohort.shares(self.weighting)
        return spectral_weights(cohort.losses, shares, weight_of_worst, self.smoothing)
