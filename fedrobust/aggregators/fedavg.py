"""Federated averaging."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedrobust.aggregators.base import WEIGHTINGS, Aggregator, Cohort, base_weights
from fedrobust.errors import require_choice


@dataclass
class FedAvg(Aggregator):
    """Minimise the mean loss over examples (`"size"`) or over users (`"equal"`).

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data".

    >>> FedAvg().weights(Cohort(users=["a", "b"], sizes=[10, 30], losses=[], round=1))
    array([0.25, 0.75])
    """

    weighting: str = "size"
    needs_losses = False

    def __post_init__(self) -> None:
        require_choice("weighting", self.weighting, WEIGHTINGS)

    def weights(self, cohort: Cohort) -> NDArray[np.float64]:
        shares = base_weights(cohort, self.weighting)
        return shares / shares.sum()
