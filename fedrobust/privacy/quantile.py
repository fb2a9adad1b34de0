"""Follows a quantile of users' losses from round to round, with one noisy count in each."""

import math

import numpy as np
from numpy.typing import NDArray

FIRST_THRESHOLD = 1.0
STEP_SIZE = 0.2
# A user adds plus or minus this to the count.
SENSITIVITY = 0.5


def next_threshold(
    threshold: float,
    losses: NDArray[np.float64],
    theta: float,
    usual_cohort: float,
    noise: float,
    random: np.random.Generator,
) -> float:
    """Raise it if more than `theta` of the users are at or above it, and else lower it.

    The count is divided by the cohort's usual size, since its real size is private too.
    """
    count = np.where(losses >= threshold, SENSITIVITY, -SENSITIVITY).sum()
    share = 0.5 + (count + noise * SENSITIVITY * random.standard_normal()) / usual_cohort
    return threshold * math.exp(STEP_SIZE * np.clip(share - theta, -1, 1))
