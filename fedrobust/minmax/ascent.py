"""The inner loop of regularised multi-step gradient descent-ascent (Nouiehed et al., 2019)."""

import math
from collections.abc import Callable

from fedrobust.minmax.projections import Point, Projection


def regularized_ascent(
    gradient: Callable[[Point], Point],
    start: Point,
    *,
    project: Projection,
    regularization: float,
    step_size: float,
    steps: int,
    accelerated: bool = False,
) -> Point:
    """Take projected ascent steps on `f(t) - regularization / 2 * |t|^2`, given f's gradient.

    `accelerated` adds Nesterov's momentum, and restarts it whenever it points downhill, so that
    the steps needed grow with the root of the condition number. Either way, a step costs one
    gradient, and `step_size` should be at most the inverse of the largest curvature.
    """
    point, ahead, speed = start, start, 1.0
    for _ in range(steps):
        moved = project(ahead + step_size * (gradient(ahead) - regularization * ahead))
        if accelerated and ((moved - ahead) * (moved - point)).sum() >= 0:
            faster = (1 + math.sqrt(1 + 4 * speed**2)) / 2
            ahead, speed = moved + (speed - 1) / faster * (moved - point), faster
        else:
            ahead, speed = moved, 1.0
        point = moved
    return point
