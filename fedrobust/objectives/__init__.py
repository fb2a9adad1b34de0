"""What a user minimises on a batch, where that is more than the loss. They need no federation."""

from fedrobust.objectives.adversarial import FiniteMax, PgdTraining, Trades
from fedrobust.objectives.attacks import Fgsm, Pgd
from fedrobust.objectives.base import Batch, Objective
from fedrobust.objectives.renyi import Renyi, joint_counts, parity, renyi_squared
from fedrobust.objectives.wasserstein import Wasserstein

__all__ = [
    "Batch",
    "Fgsm",
    "FiniteMax",
    "Objective",
    "Pgd",
    "PgdTraining",
    "Renyi",
    "Trades",
    "Wasserstein",
    "joint_counts",
    "parity",
    "renyi_squared",
]
