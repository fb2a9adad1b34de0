"""The built-in rules by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fedrobust._util.specs import parse_spec
from fedrobust.aggregators.afl import AFL
from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.baselines import Baseline, Central, Constant, Local
from fedrobust.aggregators.chi_square import ChiSquareBall, ChiSquarePenalty
from fedrobust.aggregators.coordinatewise import Median, TrimmedMean
from fedrobust.aggregators.fedavg import FedAvg
from fedrobust.aggregators.group_dro import GroupDRO
from fedrobust.aggregators.minmax import MinMax
from fedrobust.aggregators.qfedavg import QFedAvg
from fedrobust.aggregators.spectral import ExponentialSpectral, Extremile
from fedrobust.aggregators.superquantile import Superquantile
from fedrobust.aggregators.tilted import Tilted


class WithSettings(NamedTuple):
    """A rule, and the settings that it changes for its own runs."""

    aggregator: Aggregator
    settings: dict[str, Any]


def fedprox(mu: float = 0.01, weighting: str = "size") -> WithSettings:
    """FedAvg, with local steps pulled towards the round's model. Short for `proximal_mu=`."""
    return WithSettings(FedAvg(weighting), {"proximal_mu": mu})


def drfa(step_size: float = 0.1, weighting: str = "equal") -> WithSettings:
    """Minimise the worst user's loss by drawing such users more often. Short for `sampler=`."""
    return WithSettings(FedAvg(weighting), {"sampler": f"drfa:step_size={step_size}"})


AGGREGATORS: dict[str, Callable[..., Aggregator | WithSettings]] = {
    "fedavg": FedAvg,
    "fedprox": fedprox,
    "superquantile": Superquantile,
    "minmax": MinMax,
    "afl": AFL,
    "group-dro": GroupDRO,
    "drfa": drfa,
    "qfedavg": QFedAvg,
    "tilted": Tilted,
    "chi2-ball": ChiSquareBall,
    "chi2-penalty": ChiSquarePenalty,
    "extremile": Extremile,
    "exponential": ExponentialSpectral,
    "median": Median,
    "trimmed-mean": TrimmedMean,
}
ROBUST_MEANS = {"median": Median, "trimmed-mean": TrimmedMean}
STRATEGIES: dict[str, Callable[..., Aggregator | WithSettings | Baseline]] = {
    **AGGREGATORS,
    "local": Local,
    "central": Central,
    "constant": Constant,
}


def parse_robust_mean(text: str | None) -> Aggregator | None:
    return parse_spec("robust mean", text, ROBUST_MEANS).build() if text else None
