"""Superquantile aggregation, also called Δ-FL."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedrobust.aggregators.base import WEIGHTINGS, Aggregator, Cohort, base_weights
from fedrobust.errors import require_choice, require_positive


@dataclass
class Superquantile(Aggregator):
    """Minimise the mean loss of the worst-off fraction `theta` of the population.

    The weights maximise `weights @ losses` over the simplex, each capped at its base weight
    divided by `theta`. `theta=1` is FedAvg. Users tied at the boundary share what is left in
    proportion to their base weights.

    Laguel, Pillutla, Malick and Harchaoui, "A Superquantile Approach to Federated Learning with
    Heterogeneous Devices".

    >>> cohort = Cohort(users=[0, 1, 2, 3], sizes=[5, 5, 5, 5], losses=[1, 2, 3, 4], round=1)
    >>> Superquantile(0.5).weights(cohort)
    array([0. , 0. , 0.5, 0.5])
    """

    theta: float = 0.5
    weighting: str = "size"

    def __post_init__(self) -> None:
        require_positive("theta", self.theta, most=1)
        require_choice("weighting", self.weighting, WEIGHTINGS)

    def weights(self, cohort: Cohort) -> NDArray[np.float64]:
        shares = base_weights(cohort, self.weighting)
        _, level = np.unique(-cohort.losses, return_inverse=True)
        share_at_level = np.bincount(level, shares)
        share_above = share_at_level.cumsum() - share_at_level
        tail = self.theta * shares.sum()
        part_in_tail = ((tail - share_above) / share_at_level).clip(0, 1)
        return shares * part_in_tail[level] / tail
