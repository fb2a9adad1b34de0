"""What a run's settings tell the nodes to do: for the whole run, in a round, and in a step."""

import math
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.split import Split
from fedrobust.settings import Settings
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import LocalWork, Plan


class Cohorts(Enum):
    """Who trains: a round's users, everybody alone, or a cohort's worth of all rows."""

    DRAWN = auto()
    ALONE = auto()
    POOLED = auto()


def plan_for(
    settings: Settings,
    cohorts: Cohorts,
    training: Split,
    sizes: NDArray[np.int64],
    has_algorithm: bool,
) -> Plan:
    """Return what the nodes need to choose a training path. `sizes` are those of all users."""
    pooled = cohorts is Cohorts.POOLED
    cohort = settings.users_per_round or len(training.users)
    batches = np.ceil(sizes / settings.batch_size).mean() * settings.local_epochs
    batches = min(batches, settings.max_local_steps or math.inf)
    return Plan(
        settings.batch_size,
        1 if pooled else cohort,
        settings.local_epochs,
        settings.augment,
        settings.objective or "",
        settings.crop,
        settings.flip,
        settings.local_optimizer,
        user_steps=int(settings.rounds * cohort * batches),
        pooled=int(training.sizes.sum()) * cohort // len(training.users) if pooled else 0,
        is_personal=bool(cohorts is Cohorts.ALONE or has_algorithm or settings.finetune_epochs),
    )


def local_work(settings: Settings, plan: Plan, round: int) -> LocalWork:
    # Pooled rows take as many steps as the whole cohort would.
    users = (settings.users_per_round or 1) if plan.pooled else 1
    most_steps = users * (settings.max_local_steps or 0)
    return LocalWork(settings.seed, round, most_steps, settings.stragglers)


def local_step(settings: Settings, round: int) -> LocalStep:
    return LocalStep(
        settings.lr_at(round),
        settings.momentum,
        settings.weight_decay,
        settings.proximal_mu,
        settings.clip_norm or 0.0,
        settings.local_optimizer,
    )
