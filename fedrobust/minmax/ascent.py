"""The inner loop of regularised multi-step gradient descent-ascent (Nouiehed et al., 2019)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


def regularized_ascent(
    gradient: Callable[[Vector], Vector],
    start: Vector,
    *,
    project: Callable[[Vector], Vector],
    regularization: float,
    step_size: float,
    steps: int,
) -> Vector:
    """Take projected ascent steps on `f(t) - regularization / 2 * |t|^2`, given f's gradient."""
    point = start
    for _ in range(steps):
        point = project(point + step_size * (gradient(point) - regularization * point))
    return point
