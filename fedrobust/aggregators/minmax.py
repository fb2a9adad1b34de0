"""Min-max reweighting of users."""

from dataclasses import dataclass
from functools import partial

from fedrobust._util.errors import require_count, require_positive
from fedrobust.aggregators.base import Cohort, Vector
from fedrobust.aggregators.scores import ScoredRule
from fedrobust.minmax import project_simplex, regularized_ascent


@dataclass
class MinMax(ScoredRule):
    """Minimise the worst mixture of users' losses, regularised towards the base weights.

    With equal base weights that is the maximum over the simplex of
    `t @ losses - lambda / 2 * |t|^2`. Each round takes `steps` projected ascent steps on t, from
    the users' scores; the t-weighted update is the descent step. A user at zero comes back when
    their loss rises.

    Nouiehed, Sanjabi, Huang, Lee and Razaviyayn, "Solving a Class of Non-Convex Min-Max Games
    Using Iterative First Order Methods".

    Args:
        regularization: `lambda / m`, in units of the loss, so that one value suits any cohort
            size. A user whose loss is this far above the cohort's mean tends to twice their base
            weight; one this far below, to none.
        steps: Ascent steps a round.
        step_size: In units of `1 / lambda`. 1 jumps to the maximiser and forgets the past.

    >>> cohort = Cohort(users=[0, 1], sizes=[5, 5], losses=[1.0, 1.2], round=1)
    >>> MinMax(regularization=0.2, step_size=1).weights(cohort)
    array([0.25, 0.75])
    """

    regularization: float = 0.3
    steps: int = 3
    step_size: float = 0.5
    weighting: str = "equal"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("regularization", self.regularization)
        require_count("steps", self.steps)
        require_positive("step_size", self.step_size, most=1)

    def weigh(self, cohort: Cohort) -> Vector:
        positions, shares = self.positions(cohort.users), cohort.shares(self.weighting)
        weights = regularized_ascent(
            lambda _: shares * (cohort.losses - cohort.losses.max()),
            shares * self.state["scores"][positions],
            project=partial(project_simplex, metric=shares),
            regularization=self.regularization,
            step_size=self.step_size / self.regularization,
            steps=self.steps,
        )
        self.state["scores"][positions] = weights / shares
        return weights
