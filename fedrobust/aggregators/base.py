"""The interface that built-in and users' rules share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.errors import require_choice
from fedrobust.aggregators.ranks import weighted_median

Vector = NDArray[np.float64]
Updates = NDArray[np.float32]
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
    sent. It is finite, or empty for a rule whose `needs_losses` is false. `lr` is the rate at
    which they will train.
    """

    users: NDArray[Any]
    sizes: NDArray[np.int64]
    losses: Vector
    round: int
    lr: float = 1.0

    def __post_init__(self) -> None:
        for name, dtype in (("users", None), ("sizes", None), ("losses", np.float64)):
            # Copies, so that a rule that sorts or edits them in place cannot disturb the round.
            object.__setattr__(self, name, np.array(getattr(self, name), dtype))

    def select(self, members: NDArray[Any] | slice) -> "Cohort":
        """Return the users at these positions, or under this mask."""
        losses = self.losses[members] if len(self.losses) else self.losses
        return replace(self, users=self.users[members], sizes=self.sizes[members], losses=losses)

    def shares(self, weighting: str = "size") -> Vector:
        """Return the base weights, `"size"` or `"equal"`, which sum to 1."""
        require_choice("weighting", weighting, WEIGHTINGS)
        masses = self.sizes if weighting == "size" else np.ones(len(self.sizes))
        return masses / masses.sum()


class Aggregator(ABC):
    """Decides how much each user's update counts. Only `weights` is required."""

    needs_losses: bool = True

    @cached_property
    def state(self) -> dict[str, Any]:
        """Arrays and numbers that outlive the round. They are checkpointed, and reset for a run."""
        return {}

    def setup(self, population: Population) -> None:  # noqa: B027
        """Prepare for a new run."""

    @abstractmethod
    def weights(self, cohort: Cohort) -> ArrayLike:
        """Return a non-negative weight per user, on any scale. Users at zero do not train."""

    def combine(self, updates: Updates, weights: Vector, cohort: Cohort) -> ArrayLike:
        """Turn the users' changes, one flat row each, into one change.

        `cohort` holds the users who trained, and their `weights` sum to 1. Unless this is
        overridden, nodes take the weighted sum themselves and send nobody's own change.
        """
        return weights.astype(updates.dtype) @ updates

    def combine_buffers(self, changes: Vector, weights: Vector, cohort: Cohort) -> ArrayLike:
        """Do the same for buffers, such as BatchNorm's statistics.

        A rule with a `combine` of its own may be meant to resist corrupt users, so by default its
        buffers move by the weighted median.
        """
        if type(self).combine is Aggregator.combine:
            return weights @ changes
        return weighted_median(changes, weights)

    def caveat(self) -> str | None:
        """Return what a reader of the results must know, judging by `state`. It is said once."""
        return None


class WeightedRule(Aggregator):
    """A dataclass rule that starts from base weights by `"size"` or `"equal"`."""

    weighting: str

    def __post_init__(self) -> None:
        require_choice("weighting", self.weighting, WEIGHTINGS)
