"""Federated learning simulation with distributionally robust aggregation."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedrobust.aggregators.base import Aggregator as Aggregator
    from fedrobust.aggregators.base import Cohort as Cohort
    from fedrobust.aggregators.base import Population as Population
    from fedrobust.aggregators.fedavg import FedAvg as FedAvg
    from fedrobust.aggregators.minmax import MinMax as MinMax
    from fedrobust.aggregators.superquantile import Superquantile as Superquantile
    from fedrobust.data.federation import Federation as Federation
    from fedrobust.data.sources import load as load
    from fedrobust.errors import FedrobustError as FedrobustError
    from fedrobust.errors import InputError as InputError
    from fedrobust.results.result import Result as Result
    from fedrobust.simulation import simulate as simulate

# Imported on first use, so that `import fedrobust` and `--help` load neither PyTorch nor Ray.
_HOMES = {
    "Aggregator": "aggregators.base",
    "Cohort": "aggregators.base",
    "FedAvg": "aggregators.fedavg",
    "Federation": "data.federation",
    "FedrobustError": "errors",
    "InputError": "errors",
    "MinMax": "aggregators.minmax",
    "Population": "aggregators.base",
    "Result": "results.result",
    "Superquantile": "aggregators.superquantile",
    "load": "data.sources",
    "simulate": "simulation",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fedrobust' has no attribute {name!r}")
        return getattr(import_module(f"fedrobust.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
