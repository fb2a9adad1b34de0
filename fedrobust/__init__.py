"""Federated learning simulation with distributionally robust aggregation."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Flower would otherwise contact its makers' servers. It reads the first variable only once, when
# it is imported, which may have happened already.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
if _telemetry := sys.modules.get("flwr.supercore.telemetry"):
    vars(_telemetry)["FLWR_TELEMETRY_ENABLED"] = os.environ["FLWR_TELEMETRY_ENABLED"]

if TYPE_CHECKING:
    from fedrobust.aggregators.afl import AFL as AFL
    from fedrobust.aggregators.base import Aggregator as Aggregator
    from fedrobust.aggregators.base import Cohort as Cohort
    from fedrobust.aggregators.base import Population as Population
    from fedrobust.aggregators.chi_square import ChiSquareBall as ChiSquareBall
    from fedrobust.aggregators.chi_square import ChiSquarePenalty as ChiSquarePenalty
    from fedrobust.aggregators.conformance import check_aggregator as check_aggregator
    from fedrobust.aggregators.coordinatewise import Median as Median
    from fedrobust.aggregators.coordinatewise import TrimmedMean as TrimmedMean
    from fedrobust.aggregators.fedavg import FedAvg as FedAvg
    from fedrobust.aggregators.minmax import MinMax as MinMax
    from fedrobust.aggregators.qfedavg import QFedAvg as QFedAvg
    from fedrobust.aggregators.spectral import ExponentialSpectral as ExponentialSpectral
    from fedrobust.aggregators.spectral import Extremile as Extremile
    from fedrobust.aggregators.superquantile import Superquantile as Superquantile
    from fedrobust.aggregators.tilted import Tilted as Tilted
    from fedrobust.data.federation import Federation as Federation
    from fedrobust.data.partition import partition as partition
    from fedrobust.data.sources import load as load
    from fedrobust.errors import DivergedError as DivergedError
    from fedrobust.errors import FedrobustError as FedrobustError
    from fedrobust.errors import InputError as InputError
    from fedrobust.flower.interop.apps import flower_grid as flower_grid
    from fedrobust.flower.interop.apps import run_flower_apps as run_flower_apps
    from fedrobust.flower.interop.robust_fedavg import RobustFedAvg as RobustFedAvg
    from fedrobust.results.predictor import Predictor as Predictor
    from fedrobust.results.predictor import load_model as load_model
    from fedrobust.results.result import Outcome as Outcome
    from fedrobust.results.result import Result as Result
    from fedrobust.simulation.api import simulate as simulate
    from fedrobust.simulation.api import sweep as sweep
    from fedrobust.simulation.run import RoundReport as RoundReport

# Imported on first use, so that `import fedrobust` and `--help` load neither PyTorch nor Ray.
_HOMES = {
    "AFL": "aggregators.afl",
    "Aggregator": "aggregators.base",
    "Cohort": "aggregators.base",
    "Population": "aggregators.base",
    "ChiSquareBall": "aggregators.chi_square",
    "ChiSquarePenalty": "aggregators.chi_square",
    "check_aggregator": "aggregators.conformance",
    "Median": "aggregators.coordinatewise",
    "TrimmedMean": "aggregators.coordinatewise",
    "FedAvg": "aggregators.fedavg",
    "MinMax": "aggregators.minmax",
    "QFedAvg": "aggregators.qfedavg",
    "ExponentialSpectral": "aggregators.spectral",
    "Extremile": "aggregators.spectral",
    "Superquantile": "aggregators.superquantile",
    "Tilted": "aggregators.tilted",
    "Federation": "data.federation",
    "partition": "data.partition",
    "load": "data.sources",
    "DivergedError": "errors",
    "FedrobustError": "errors",
    "InputError": "errors",
    "RoundReport": "simulation.run",
    "flower_grid": "flower.interop.apps",
    "run_flower_apps": "flower.interop.apps",
    "RobustFedAvg": "flower.interop.robust_fedavg",
    "Predictor": "results.predictor",
    "load_model": "results.predictor",
    "Outcome": "results.result",
    "Result": "results.result",
    "simulate": "simulation.api",
    "sweep": "simulation.api",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fedrobust' has no attribute {name!r}")
        return getattr(import_module(f"fedrobust.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
