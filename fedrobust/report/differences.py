"""Paired confidence intervals, over seeds, for a strategy's difference from the baseline."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from fedrobust.metrics.summary import TOLERANCE

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """`interval` is None where the seeds cannot tell how large the noise is."""

    estimate: float
    interval: tuple[float, float] | None

    @property
    def is_real(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def paired_difference(baseline: ArrayLike, ours: ArrayLike) -> Difference:
    """Compare one statistic, given seed by seed, with Student's t."""
    gaps = np.subtract(ours, baseline)
    rounding = TOLERANCE * np.abs(baseline).max()
    gaps = np.where(np.abs(gaps) <= rounding, 0, gaps)
    seeds, estimate = len(gaps), float(gaps.mean())
    # Error rates are discrete, so a few seeds can agree exactly by chance, and t is then infinite.
    # Only their signs count, which chance makes equal with this probability.
    tied = estimate != 0 and np.ptp(gaps) <= rounding
    if seeds == 1 or (tied and 0.5 ** (seeds - 1) > 1 - CONFIDENCE):
        return Difference(estimate, None)
    margin = stdtrit(seeds - 1, (1 + CONFIDENCE) / 2) * gaps.std(ddof=1) / math.sqrt(seeds)
    return Difference(estimate, (estimate - margin, estimate + margin))
