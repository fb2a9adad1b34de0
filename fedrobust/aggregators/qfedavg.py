"""q-fair federated learning."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedrobust._util.devices import library_of, like, to_host
from fedrobust._util.errors import require_between
from fedrobust.aggregators.base import Cohort, LossRule, Updates, Vector

SMALLEST_LOSS = 1e-10
# A step below this share of the weighted mean of the changes gets a caveat.
VANISHING_STEP = 0.05


@dataclass
class QFedAvg(LossRule):
    """Minimise the mean of `losses ** (q + 1)`, with a step that shrinks as q grows (q-FFL).

    Users weigh `loss ** q`, and the step is divided by the authors' estimate of the curvature,
    which needs the norm of each user's update. `q=0` is FedAvg.

    Li, Sanjabi, Beirami and Smith, "Fair Resource Allocation in Federated Learning".

    >>> QFedAvg(q=1).weights(Cohort(users=[0, 1], sizes=[5, 5], losses=[1, 3], round=1))
    array([0.25, 0.75])
    """

    q: float = 1.0
    weighting: str = "size"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("q", self.q, 0)

    def weigh(self, cohort: Cohort) -> Vector:
        losses = _positive_losses(cohort)
        weights = cohort.shares(self.weighting) * (losses / losses.max()) ** self.q
        return weights / weights.sum()

    def combine(self, updates: Updates, weights: Vector, cohort: Cohort) -> Updates:
        squares = to_host(library_of(updates).linalg.vecdot(updates, updates))
        return like(weights * self.step_factor(squares, weights, cohort), updates) @ updates

    def step_factor(self, squares: Vector, weights: Vector, cohort: Cohort) -> float:
        """Return what the weighted mean is multiplied by, given each update's squared norm."""
        curvatures = self.q * squares / (cohort.lr * _positive_losses(cohort))
        factor = float(1 / (1 + weights @ curvatures))
        self.state["steps"] = self.state.get("steps", 0) + 1
        self.state["sum_of_factors"] = self.state.get("sum_of_factors", 0) + factor
        return factor

    def combine_buffers(self, changes: Vector, weights: Vector, cohort: Cohort) -> ArrayLike:
        if type(self).combine is QFedAvg.combine:
            return like(weights, changes) @ changes
        return super().combine_buffers(changes, weights, cohort)

    def caveat(self) -> str | None:
        steps, total = self.state.get("steps", 0), self.state.get("sum_of_factors", 0)
        if not total < VANISHING_STEP * steps:
            return None
        divisor = steps / max(total, np.finfo(float).tiny)
        return (
            f"q-FedAvg's step has averaged 1/{divisor:,.0f} of FedAvg's, so the model moves "
            f"little; q={self.q / (divisor - 1):.1g} would give about half, and tilted favours "
            "high losses at the full step"
        )


def _positive_losses(cohort: Cohort) -> Vector:
    if (cohort.losses < 0).any():
        raise ValueError("q-FedAvg needs a loss that is never negative")
    return cohort.losses + SMALLEST_LOSS
