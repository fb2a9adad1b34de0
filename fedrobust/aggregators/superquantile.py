"""Superquantile aggregation, also called Δ-FL."""

from dataclasses import dataclass

import numpy as np

from fedrobust._util.errors import require_between, require_choice, require_positive
from fedrobust.aggregators.base import Cohort, LossRule, Vector
from fedrobust.aggregators.ranks import ROUNDING
from fedrobust.aggregators.spectral import spectral_weights
from fedrobust.errors import InputError


@dataclass
class Superquantile(LossRule):
    """Minimise the mean loss of the worst-off fraction `theta` of the population (Δ-FL).

    The weights maximise `weights @ losses` over the simplex, each capped at its base weight
    divided by `theta`. `theta=1` is FedAvg. Users tied at the boundary share what is left in
    proportion to their base weights.

    Laguel, Pillutla, Malick and Harchaoui, "A Superquantile Approach to Federated Learning with
    Heterogeneous Devices".

    Args:
        variant: `"filter"` is the authors' released code: everyone at or above the `1 - theta`
            quantile of the losses keeps their whole base weight.
        smoothing: Penalises the χ² distance from the base weights, in units of the loss.

    >>> cohort = Cohort(users=[0, 1, 2, 3], sizes=[5, 5, 5, 5], losses=[1, 2, 3, 4], round=1)
    >>> Superquantile(0.5).weights(cohort)
    array([0. , 0. , 0.5, 0.5])
    >>> 3 * Superquantile(0.5, variant="filter").weights(cohort)
    array([0., 1., 1., 1.])
    >>> 16 * Superquantile(0.5, smoothing=2).weights(cohort)
    array([1., 3., 5., 7.])
    """

    theta: float = 0.5
    weighting: str = "size"
    variant: str = "exact"
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("theta", self.theta, most=1)
        require_choice("variant", self.variant, ("exact", "filter"))
        require_between("smoothing", self.smoothing, 0)
        if self.smoothing and self.variant == "filter":
            raise InputError("smoothing applies to the exact variant only")

    def weigh(self, cohort: Cohort) -> Vector:
        losses, shares = cohort.losses, cohort.shares(self.weighting)
        if self.variant == "exact":
            return spectral_weights(
                losses, shares, lambda worst: (worst / self.theta).clip(max=1), self.smoothing
            )
        order = np.argsort(losses)
        below = np.searchsorted(shares[order].cumsum()[:-1], 1 - self.theta - ROUNDING)
        kept = np.where(losses >= losses[order[below]], shares, 0)
        return kept / kept.sum()
