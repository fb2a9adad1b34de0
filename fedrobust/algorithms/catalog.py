"""The built-in local algorithms by name."""

from collections.abc import Callable

from fedrobust.algorithms.base import LocalAlgorithm
from fedrobust.algorithms.ditto import Ditto
from fedrobust.algorithms.kept_layers import FedBN, FedPer
from fedrobust.algorithms.scaffold import Scaffold

ALGORITHMS: dict[str, Callable[..., LocalAlgorithm]] = {
    "scaffold": Scaffold,
    "ditto": Ditto,
    "fedbn": FedBN,
    "fedper": FedPer,
}
