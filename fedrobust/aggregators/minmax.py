"""Min-max reweighting of users."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust.aggregators.base import Aggregator, Cohort, Population
from fedrobust.errors import require_count, require_positive
from fedrobust.minmax import project_simplex, regularized_ascent


@dataclass
class MinMax(Aggregator):
    """Minimise the maximum over the simplex of `t @ losses - lambda / 2 * |t|^2`.

    Each round takes `steps` projected ascent steps on t; the t-weighted update is the descent
    step. Every user keeps a score between rounds, initially 1, and a cohort of m users starts from
    `t = scores / m`. A user at zero comes back when their loss rises. Sizes play no part.

    Nouiehed, Sanjabi, Huang, Lee and Razaviyayn, "Solving a Class of Non-Convex Min-Max Games
    Using Iterative First Order Methods".

    Args:
        regularization: `lambda / m`, in units of the loss, so that one value suits any cohort
            size. A user whose loss is this far above the cohort's mean tends to twice the mean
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
    state: dict[str, NDArray[Any]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        require_positive("regularization", self.regularization)
        require_count("steps", self.steps)
        require_positive("step_size", self.step_size, most=1)

    def setup(self, population: Population) -> None:
        self.state = {"users": np.sort(population.users), "scores": np.ones(len(population.users))}

    def weights(self, cohort: Cohort) -> NDArray[np.float64]:
        if not self.state:
            self.setup(Population(cohort.users, cohort.sizes))
        known, scores = self.state["users"], self.state["scores"]
        positions = np.searchsorted(known, cohort.users).clip(max=len(known) - 1)
        if (known[positions] != cohort.users).any():
            raise ValueError("the cohort has unknown users; call setup() with the whole population")
        count = len(positions)
        penalty = self.regularization * count
        weights = regularized_ascent(
            lambda _: cohort.losses,
            scores[positions] / count,
            project=project_simplex,
            regularization=penalty,
            step_size=self.step_size / penalty,
            steps=self.steps,
        )
        scores[positions] = weights * count
        return weights
