"""The problem `min over x, max over y, of f(x, y)`, and how near a point is to solving it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fedrobust._util.errors import require_count
from fedrobust.errors import DivergedError
from fedrobust.minmax.projections import Point, Projection, norm, unconstrained

Iterates = Iterator[tuple[Point, Point]]
BISECTIONS = 40
LONGEST_PROBE = 1e7


class Solution(NamedTuple):
    """`converged` says whether `gap` came within the tolerance."""

    x: Point
    y: Point
    gap: float
    steps: int
    converged: bool


@dataclass(frozen=True)
class Game:
    """A differentiable function of two tensors, with the projection onto each player's set.

    The function may be random; each gradient then comes from a call of its own.
    """

    objective: Callable[[Point, Point], Point]
    project_x: Projection = unconstrained
    project_y: Projection = unconstrained

    def gradients(self, x: Point, y: Point, of: str = "xy") -> tuple[Point, ...]:
        """Return the objective's gradient for each player named in `of`."""
        import torch

        with torch.enable_grad():
            leaves = {"x": x.detach(), "y": y.detach()}
            wanted = [leaves[player].requires_grad_() for player in of]
            value = self.objective(*leaves.values())
            return torch.autograd.grad(value, wanted, materialize_grads=True)

    def nash_gap(self, x: Point, y: Point) -> float:
        """Return the least ε for which this is an ε-first-order Nash equilibrium.

        That is the most that either player gains, to first order, by a feasible move of length 1.
        """
        for_x, for_y = self.gradients(x, y)
        gains = _best_gain(x, -for_x, self.project_x), _best_gain(y, for_y, self.project_y)
        return max(gains) if math.isfinite(sum(gains)) else math.inf

    def solve(
        self, iterates: Iterates, tolerance: float, most_steps: int, check_every: int = 10
    ) -> Solution:
        """Follow a solver until the Nash gap is within the tolerance, or the steps run out."""
        require_count("most_steps", most_steps)
        for steps, (x, y) in enumerate(iterates, 1):
            if steps % check_every == 0 or steps == most_steps:
                gap = self.nash_gap(x, y)
                if gap == math.inf:
                    raise DivergedError(f"the solver diverged by step {steps}; take smaller steps")
                if gap <= tolerance or steps == most_steps:
                    return Solution(x, y, gap, steps, gap <= tolerance)
        raise ValueError("the solver's iterates ran out")


def _best_gain(point: Point, uphill: Point, project: Projection) -> float:
    """The best move is the projection of a step uphill, whose length is found by bisection."""
    length = norm(uphill)
    if project is unconstrained or not 0 < length < math.inf:
        return length
    point, low, high = point.detach(), 1.0, LONGEST_PROBE
    for _ in range(BISECTIONS):
        middle = math.sqrt(low * high)
        too_far = norm(project(point + middle / length * uphill) - point) > 1
        low, high = (low, middle) if too_far else (middle, high)
    return float((uphill * (project(point + low / length * uphill) - point)).sum())
