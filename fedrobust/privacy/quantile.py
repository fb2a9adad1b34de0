"""Follows a quantile of users' losses from round to round, with one noisy count in each."""

import math

import numpy as np
from numpy.typing import NDArray

# Low, so that a run begins as FedAvg and wastes no budget on rounds in which nobody trains.
FIRST_THRESHOLD = 0.01
# A user adds plus or minus this to the count.
SENSITIVITY = 0.5


def noisy_share(
    in_tail: NDArray[np.bool_], usual_cohort: float, noise: float, random: np.random.Generator
) -> float:
    """The count is divided by the cohort's usual size, since its real size is private too."""
    count = np.where(in_tail, SENSITIVITY, -SENSITIVITY).sum()
    return float(0.5 + (count + noise * SENSITIVITY * random.standard_normal()) / usual_cohort)


def next_threshold(threshold: float, share: float, theta: float, round: int) -> float:
    """Raise it if more than `theta` of the users reached it, and else lower it.

    Early steps are long, since the losses' scale is unknown and changes fastest then.
    """
    return threshold * math.exp(np.clip(share / theta - 1, -1, 1) / math.sqrt(round))
