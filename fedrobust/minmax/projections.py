"""Euclidean projections."""

import numpy as np
from numpy.typing import NDArray


def project_simplex(
    point: NDArray[np.float64], metric: NDArray[np.float64] | None = None
) -> NDArray[np.float64]:
    """Return the nearest vector that is non-negative and sums to 1.

    With a positive `metric`, nearest by `sum((vector - point)^2 / metric)`.

    >>> project_simplex(np.array([10.0, 9.5, 5.0]))
    array([0.75, 0.25, 0.  ])
    """
    metric = np.ones_like(point) if metric is None else metric
    heights = point / metric
    # A common shift changes nothing, and keeps the 1 below from vanishing beside huge entries.
    heights = (heights - heights.max()).clip(min=-1 / metric[heights.argmax()])
    order = (-heights).argsort()
    thresholds = ((metric * heights)[order].cumsum(0) - 1) / metric[order].cumsum(0)
    return metric * (heights - thresholds.max()).clip(min=0)
