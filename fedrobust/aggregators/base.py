"""The interface that built-in and users' rules share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust.errors import InputError

WEIGHTINGS = ("size", "equal")


@dataclass(frozen=True, eq=False)
class Population:
    """All training users: their ids and numbers of examples."""

    users: NDArray[Any]
    sizes: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Cohort:
    """The users drawn for one round, counted from 1.

    `losses` holds each user's mean loss on all their examples, at the model they are about to be
    sent. It is finite, or empty for a rule whose `needs_losses` is false.
    """

    users: NDArray[Any]
    sizes: NDArray[np.int64]
    losses: NDArray[np.float64]
    round: int

    def __post_init__(self) -> None:
        for name, dtype in (("users", None), ("sizes", None), ("losses", np.float64)):
            # Copies, so that a rule that sorts or edits them in place cannot disturb the round.
            object.__setattr__(self, name, np.array(getattr(self, name), dtype))


class Aggregator(ABC):
    """Decides how much each user's update counts. Only `weights` is required."""

    needs_losses: bool = True

    def setup(self, population: Population) -> None:  # noqa: B027
        """Prepare for a new run."""

    @abstractmethod
    def weights(self, cohort: Cohort) -> ArrayLike:
        """Return a non-negative weight per user, on any scale. Users at zero do not train."""


def base_weights(cohort: Cohort, weighting: str) -> NDArray[np.float64]:
    """Return each user's unnormalised share of the population that a rule starts from."""
    return cohort.sizes.astype(np.float64) if weighting == "size" else np.ones(len(cohort.sizes))


def normalized_weights(aggregator: Aggregator, cohort: Cohort) -> NDArray[np.float64]:
    """Call the rule, check its answer, and scale it to sum to 1."""
    weights = np.asarray(aggregator.weights(cohort), np.float64)
    if weights.shape != cohort.users.shape:
        problem = f"shape {weights.shape} for {len(cohort.users)} users"
    elif not np.isfinite(weights).all():
        problem = "a NaN or infinite weight"
    elif (weights < 0).any():
        problem = "a negative weight"
    elif not weights.any():
        problem = "only zeros"
    else:
        weights = weights / weights.max()  # so that the sum cannot overflow
        return weights / weights.sum()
    raise InputError(
        f"{type(aggregator).__name__}.weights returned {problem} in round {cohort.round}"
    )
