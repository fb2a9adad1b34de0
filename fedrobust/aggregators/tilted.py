"""Tilted empirical risk, which is also KL-regularised robust optimisation."""

from dataclasses import dataclass

import numpy as np

from fedrobust._util.errors import require_between
from fedrobust.aggregators.base import Cohort, LossRule, Vector


@dataclass
class Tilted(LossRule):
    """Minimise `log(mean(exp(tilt * losses))) / tilt`: the worst mixture under a KL penalty.

    0 is FedAvg, a large tilt serves the worst user, and a negative one plays down outliers.

    Li, Beirami, Sanjabi and Smith, "Tilted Empirical Risk Minimization".

    >>> Tilted(np.log(3)).weights(Cohort(users=[0, 1], sizes=[5, 5], losses=[1, 2], round=1))
    array([0.25, 0.75])
    """

    tilt: float = 1.0
    weighting: str = "size"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("tilt", self.tilt, -1e6, 1e6)

    def weigh(self, cohort: Cohort) -> Vector:
        exponents = self.tilt * cohort.losses
        weights = cohort.shares(self.weighting) * np.exp(exponents - exponents.max())
        return weights / weights.sum()
