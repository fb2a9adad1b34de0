"""Federated averaging."""

from dataclasses import dataclass

from fedrobust.aggregators.base import Cohort, Vector, WeightedRule


@dataclass
class FedAvg(WeightedRule):
    """Minimise the mean loss over examples (`"size"`) or over users (`"equal"`).

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data".

    >>> FedAvg().weights(Cohort(users=["a", "b"], sizes=[10, 30], losses=[], round=1))
    array([0.25, 0.75])
    """

    weighting: str = "size"
    needs_losses = False

    def weights(self, cohort: Cohort) -> Vector:
        return cohort.shares(self.weighting)
