"""The interface that built-in and users' rules share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.errors import require_choice
from fedrobust._util.randomness import Purpose, generator
from fedrobust.aggregators.outliers import inliers, require_outliers
from fedrobust.aggregators.ranks import weighted_median

Vector = NDArray[np.float64]
Updates = NDArray[np.float32]
WEIGHTINGS = ("size", "equal")


@dataclass(frozen=True, eq=False)
class Population:
    """All training users: their ids, numbers of examples, and groups if the data has any."""

    users: NDArray[Any]
    sizes: NDArray[np.int64]
    groups: NDArray[Any] | None = None


@dataclass(frozen=True, eq=False)
class Cohort:
    """The users drawn for one round, counted from 1.

    `losses` holds each user's mean loss on all their examples, at the model they are about to be
    sent. It is finite, or empty for a rule whose `needs_losses` is false. `lr` is the rate at
    which they will train. `groups` names each user's group, if the data has any. `factors` is how
    much each user stands for, where a sampler draws some more often than others.
    """

    users: NDArray[Any]
    sizes: NDArray[np.int64]
    losses: Vector
    round: int
    lr: float = 1.0
    groups: NDArray[Any] | None = None
    factors: Vector | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("users", "sizes", "losses", "groups", "factors"):
            # Copies, so that a rule that sorts or edits them in place cannot disturb the round.
            if (values := getattr(self, name)) is not None:
                dtype = np.float64 if name == "losses" else None
                object.__setattr__(self, name, np.array(values, dtype))

    @cached_property
    def rng(self) -> np.random.Generator:
        """For a rule's own draws. It depends on the run's seed and the round alone."""
        return generator(self.seed, Purpose.RULE, self.round)

    def select(self, members: NDArray[Any] | slice) -> "Cohort":
        """Return the users at these positions, or under this mask."""
        return replace(
            self,
            users=self.users[members],
            sizes=self.sizes[members],
            losses=self.losses[members] if len(self.losses) else self.losses,
            groups=None if self.groups is None else self.groups[members],
            factors=None if self.factors is None else self.factors[members],
        )

    def shares(self, weighting: str = "size") -> Vector:
        """Return the base weights, `"size"` or `"equal"`, times `factors`. They sum to 1."""
        require_choice("weighting", weighting, WEIGHTINGS)
        masses = self.sizes if weighting == "size" else np.ones(len(self.sizes))
        masses = masses if self.factors is None else masses * self.factors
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


@dataclass
class LossRule(WeightedRule):
    """A rule that follows the loss, and so would favour users whose labels are wrong.

    Args:
        outliers: `"auto"` leaves out users whose loss is far above the cohort's median, and a
            fraction leaves out that share with the highest losses. The rule weighs the rest.
    """

    outliers: float | str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_outliers(self.outliers)

    def weights(self, cohort: Cohort) -> Vector:
        kept = inliers(cohort.losses, self.outliers)
        if kept.all():
            return self.weigh(cohort)
        weights = np.zeros(len(kept))
        weights[kept] = self.weigh(cohort.select(kept))
        return weights

    @abstractmethod
    def weigh(self, cohort: Cohort) -> Vector:
        """Return the weights of a cohort without its outliers."""
