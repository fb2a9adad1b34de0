"""Euclidean projections, for NumPy arrays and PyTorch tensors alike."""

from collections.abc import Callable
from typing import Any, TypeAlias

# An array or a tensor. Only what the two have in common is used.
Point: TypeAlias = Any
Projection = Callable[[Point], Point]


def unconstrained(point: Point) -> Point:
    return point


def project_simplex(point: Point, metric: Point = None) -> Point:
    """Return the nearest vector that is non-negative and sums to 1.

    With a positive `metric`, nearest by `sum((vector - point)^2 / metric)`.

    >>> import numpy as np
    >>> project_simplex(np.array([10.0, 9.5, 5.0]))
    array([0.75, 0.25, 0.  ])
    """
    metric = point**0 if metric is None else metric
    heights = point / metric
    # A common shift changes nothing, and keeps the 1 below from vanishing beside huge entries.
    heights = (heights - heights.max()).clip(min=-1 / metric[heights.argmax()])
    order = (-heights).argsort()
    thresholds = ((metric * heights)[order].cumsum(0) - 1) / metric[order].cumsum(0)
    return metric * (heights - thresholds.max()).clip(min=0)


def project_box(point: Point, low: Point = -1.0, high: Point = 1.0) -> Point:
    """Return the nearest point with every entry between its bounds."""
    return point.clip(min=low).clip(max=high)


def project_ball(point: Point, radius: float = 1.0, center: Point = 0.0) -> Point:
    """Return the nearest point within this Euclidean distance of the centre.

    >>> import numpy as np
    >>> project_ball(np.array([3.0, 4.0]))
    array([0.6, 0.8])
    """
    distance = norm(point - center)
    return point if distance <= radius else center + (point - center) * (radius / distance)


def norm(point: Point) -> float:
    return float((point * point).sum() ** 0.5)
