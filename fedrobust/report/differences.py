"""Paired confidence intervals for the difference between a strategy and the baseline."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fedrobust.report.study import Record
from fedrobust.results.statistics import statistics_of_rows

CONFIDENCE = 0.95
RESAMPLES = 1000
MOST_USERS_RESAMPLED = 2000
# With fewer, resampling gives intervals that are far too narrow.
FEWEST_USERS_RESAMPLED = 10


class Difference(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def is_noise(self) -> bool:
        return bool(self.low <= 0 <= self.high)


def paired_differences(pairs: list[tuple[Record, Record]], keys: list[str]) -> list[Difference]:
    """Use Student's t over seeds, or with one seed, a bootstrap over test users."""
    gaps = np.array([[ours.summary[k] - base.summary[k] for k in keys] for base, ours in pairs])
    if len(pairs) > 1:
        quantile = stdtrit(len(pairs) - 1, (1 + CONFIDENCE) / 2)
        reach = quantile * gaps.std(axis=0, ddof=1) / math.sqrt(len(pairs))
    else:
        reach = _bootstrap_reach(*pairs[0], keys)
    return [
        Difference(gap, gap - far, gap + far) for gap, far in zip(gaps.mean(0), reach, strict=True)
    ]


def _bootstrap_reach(base: Record, ours: Record, keys: list[str]) -> list[float]:
    if (users := len(base.errors)) < FEWEST_USERS_RESAMPLED:
        return [math.inf] * len(keys)
    # A smaller resample varies more, by a known factor, and is quicker.
    drawn = min(users, MOST_USERS_RESAMPLED)
    picks = np.random.default_rng(0).integers(users, size=(RESAMPLES, drawn))
    before, after = (statistics_of_rows(run.errors[picks]) for run in (base, ours))
    quantile = stdtrit(users - 1, (1 + CONFIDENCE) / 2) * math.sqrt(drawn / users)
    return [quantile * (after[key] - before[key]).std(ddof=1) for key in keys]
