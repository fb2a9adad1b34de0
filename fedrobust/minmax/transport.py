"""Optimal transport with a KL penalty, as a loss for a generator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from fedrobust._util.errors import require_count, require_positive
from fedrobust.minmax.projections import Point


@dataclass
class RegularizedTransport:
    """The least `E[cost] + regularization * KL(plan | p x q)` between two samples, by its dual.

    Each call ascends the two potentials in turn, exactly and in log space, over all pairs. It
    starts from the last call's potential, extended to the new points. The plan is then frozen, so
    the gradient is that of the cost under it.

    Args:
        cost: Takes two tensors of points, and returns the matrix of their pairs' costs.
        steps: Ascents of each potential in a call.
    """

    cost: Callable[[Point, Point], Point]
    regularization: float
    steps: int = 5
    _last: tuple[Point, Point] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        require_positive("regularization", self.regularization)
        require_count("steps", self.steps)

    def __call__(self, x: Point, y: Point) -> Point:
        costs = self.cost(x, y)
        frozen = costs.detach()
        if self._last:
            f = self._best_reply(self.cost(x, self._last[0]).detach(), self._last[1])
        else:
            f = frozen.new_zeros(len(x))
        for _ in range(self.steps):
            f = self._best_reply(frozen, self._best_reply(frozen.T, f))
        g = self._best_reply(frozen.T, f)
        self._last = y.detach(), g
        ratio = _bounded_exp((f[:, None] + g - frozen) / self.regularization)
        return f.mean() + g.mean() + (ratio * (costs - frozen)).mean()

    def _best_reply(self, costs: Point, potential: Point) -> Point:
        """Return the rows' potential that maximises the dual, given the columns'."""
        exponents = (potential - costs) / self.regularization
        top = exponents.amax(dim=1, keepdim=True)
        total = _bounded_exp(exponents - top).sum(dim=1)
        return -self.regularization * (top[:, 0] + total.log() - math.log(len(potential)))


def _bounded_exp(exponents: Point) -> Point:
    """Most pairs are far apart, and underflow would take the processor's slow path."""
    return exponents.clamp_(min=-40).exp_()
