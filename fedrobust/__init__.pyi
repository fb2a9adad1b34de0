# The public names. Each is imported on first use. `report` is named through `api`: from its own
# package, lazy_loader would change this module's class, and Ray could not send code that uses it.
from .aggregators.afl import AFL as AFL
from .aggregators.base import Aggregator as Aggregator
from .aggregators.base import Cohort as Cohort
from .aggregators.base import Population as Population
from .aggregators.chi_square import ChiSquareBall as ChiSquareBall
from .aggregators.chi_square import ChiSquarePenalty as ChiSquarePenalty
from .aggregators.conformance import check_aggregator as check_aggregator
from .aggregators.coordinatewise import Median as Median
from .aggregators.coordinatewise import TrimmedMean as TrimmedMean
from .aggregators.fedavg import FedAvg as FedAvg
from .aggregators.minmax import MinMax as MinMax
from .aggregators.qfedavg import QFedAvg as QFedAvg
from .aggregators.spectral import ExponentialSpectral as ExponentialSpectral
from .aggregators.spectral import Extremile as Extremile
from .aggregators.superquantile import Superquantile as Superquantile
from .aggregators.tilted import Tilted as Tilted
from .data.federation import Federation as Federation
from .data.partition import partition as partition
from .data.sources import load as load
from .errors import DivergedError as DivergedError
from .errors import FedrobustError as FedrobustError
from .errors import InputError as InputError
from .flower.deployment import Deployment as Deployment
from .flower.interop.apps import flower_grid as flower_grid
from .flower.interop.apps import run_flower_apps as run_flower_apps
from .flower.interop.robust_fedavg import RobustFedAvg as RobustFedAvg
from .metrics.base import Metric as Metric
from .models.tasks import Classification as Classification
from .models.tasks import Multilabel as Multilabel
from .models.tasks import Regression as Regression
from .models.tasks import Sequence as Sequence
from .models.tasks import Task as Task
from .results.predictor import Predictor as Predictor
from .results.predictor import load_model as load_model
from .results.result import Outcome as Outcome
from .results.result import Result as Result
from .simulation.api import report as report
from .simulation.api import simulate as simulate
from .simulation.api import sweep as sweep
from .simulation.run import RoundReport as RoundReport

__version__: str
