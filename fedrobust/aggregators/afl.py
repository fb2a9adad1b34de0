"""Agnostic federated learning."""

from dataclasses import dataclass

from fedrobust._util.errors import require_positive
from fedrobust.aggregators.base import Cohort, Vector
from fedrobust.aggregators.scores import ScoredRule
from fedrobust.minmax import project_simplex


@dataclass
class AFL(ScoredRule):
    """Minimise the worst user's loss, by simultaneous descent and ascent with no regulariser.

    A round trains with the weights that the users have, then moves them by
    `t <- Proj(t + step_size / m * losses)`.

    Mohri, Sivek and Suresh, "Agnostic Federated Learning".

    >>> rule, cohort = AFL(step_size=1), Cohort(users=[0, 1], sizes=[5, 5], losses=[1, 2], round=1)
    >>> rule.weights(cohort), rule.weights(cohort)
    (array([0.5, 0.5]), array([0.25, 0.75]))
    """

    step_size: float = 0.2
    weighting: str = "equal"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("step_size", self.step_size)

    def weigh(self, cohort: Cohort) -> Vector:
        positions, shares = self.positions(cohort.users), cohort.shares(self.weighting)
        # The scores of a partial cohort need not add up.
        weights = project_simplex(shares * self.state["scores"][positions], shares)
        ascent = self.step_size * shares * (cohort.losses - cohort.losses.max())
        self.state["scores"][positions] = project_simplex(weights + ascent, shares) / shares
        return weights
