"""Distributional robustness over known groups of users."""

from dataclasses import dataclass

import numpy as np

from fedrobust._util.errors import require_positive
from fedrobust.aggregators.base import Cohort, LossRule, Population, Vector

# Keeps a group whose weight has vanished within reach of coming back.
LOWEST_LOG_WEIGHT = -30.0


@dataclass
class GroupDRO(LossRule):
    """Minimise the mean loss of the worst-off group of users.

    Each round multiplies a group's weight by `exp(step_size * its drawn members' mean loss)`. The
    weight is divided among those members by the group's usual share of a cohort, so that it holds
    on average however few of them are drawn. Without groups, each user is one.

    >>> rule = GroupDRO(step_size=np.log(3))
    >>> rule.setup(Population(np.arange(3), np.ones(3, int), groups=np.array(["a", "a", "b"])))
    >>> rule.weights(Cohort([0, 1, 2], [1, 1, 1], [1, 1, 2], round=1, groups=["a", "a", "b"]))
    array([0.125, 0.125, 0.75 ])
    """

    step_size: float = 0.1
    weighting: str = "equal"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("step_size", self.step_size)

    def setup(self, population: Population) -> None:
        labels = population.users if population.groups is None else population.groups
        groups, places = np.unique(labels, return_inverse=True)
        masses = np.bincount(places, population.sizes if self.weighting == "size" else None)
        self.state = {
            "groups": groups,
            "shares": masses / masses.sum(),
            "log_weights": np.zeros(len(groups)),
        }

    def weigh(self, cohort: Cohort) -> Vector:
        if not self.state:  # outside a run
            self.setup(Population(cohort.users, cohort.sizes, cohort.groups))
        labels = cohort.users if cohort.groups is None else cohort.groups
        places, shares = (
            np.searchsorted(self.state["groups"], labels),
            cohort.shares(self.weighting),
        )
        if not np.array_equal(self.state["groups"].take(places, mode="clip"), labels):
            raise ValueError("a user's group was not known when training began")
        present, members = np.unique(places, return_inverse=True)
        losses = np.bincount(members, shares * cohort.losses) / np.bincount(members, shares)

        # Losses count from their weighted mean, so that an absent group neither gains nor loses.
        log_weights = self.state["log_weights"]
        typical = np.average(losses, weights=np.exp(log_weights[present]))
        log_weights[present] += self.step_size * (losses - typical)
        log_weights[:] = (log_weights - log_weights.max()).clip(min=LOWEST_LOG_WEIGHT)
        weights = np.exp(log_weights[places]) * shares / self.state["shares"][places]
        return weights / weights.sum()
