"""Which users' losses are so high that their data, rather than the model, is probably at fault."""

import math

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import require_between
from fedrobust.aggregators.ranks import ROUNDING
from fedrobust.errors import InputError

DEVIATIONS = 4
# Makes the median absolute deviation of normal data its standard deviation.
NORMAL_SCALE = 1.4826


def require_outliers(outliers: object) -> None:
    if isinstance(outliers, str) and outliers not in ("auto", "none"):
        raise InputError(f"outliers must be auto, none or a share such as 0.2; got {outliers!r}")
    if not isinstance(outliers, str | None):
        require_between("outliers", outliers, 0, 0.9)


def inliers(losses: NDArray[np.float64], outliers: float | str | None) -> NDArray[np.bool_]:
    """Users with equal losses stay or go together, and the lowest loss always stays.

    >>> inliers(np.array([1.0, 1.2, 0.9, 1.1, 4.0]), "auto")
    array([ True,  True,  True,  True, False])
    """
    limit = math.inf
    if outliers == "auto":
        median = np.median(losses)
        spread = NORMAL_SCALE * np.median(np.abs(losses - median))
        limit = float(median + DEVIATIONS * spread) if spread else limit
    elif outliers and not isinstance(outliers, str):
        limit = np.sort(losses)[-1 - math.floor(outliers * len(losses) + ROUNDING)]
    return losses <= limit
