"""Euclidean projections."""

import numpy as np
from numpy.typing import NDArray


def project_simplex(point: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the nearest vector that is non-negative and sums to 1.

    >>> project_simplex(np.array([10.0, 9.5, 5.0]))
    array([0.75, 0.25, 0.  ])
    """
    # A common shift changes nothing, and keeps the 1 below from vanishing beside huge entries.
    point = (point - point.max()).clip(min=-1)
    descending = np.sort(point)[::-1]
    thresholds = (descending.cumsum() - 1) / np.arange(1, len(point) + 1)
    return (point - thresholds.max()).clip(min=0)
