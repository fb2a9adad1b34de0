"""What a server asks of a node's trainer, and what it gets back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import library_of

# Each user's weight in the sum of the changes, or None to get every user's own change.
Weights = NDArray[np.float64] | None


class Plan(NamedTuple):
    """What stays the same throughout a run, and decides the shapes that a path is built for.

    `user_steps` is about how many local steps the run takes in all. With `pooled`, a round draws
    that many rows from all the users that it names, and trains on them as one user's. If it
    `is_personal`, users may start from models of their own.
    """

    batch_size: int
    largest_cohort: int
    epochs: int = 1
    augment: float = 0.0
    objective: str = ""
    crop: int = 0
    flip: float = 0.0
    optimizer: str = "sgd"
    user_steps: int = 0
    pooled: int = 0
    is_personal: bool = False


class LocalWork(NamedTuple):
    """What the server asks of every user in one round. No `max_steps` means no cap.

    No `epochs` means the plan's.
    """

    seed: int
    round: int
    max_steps: int = 0
    stragglers: float = 0.0
    epochs: int = 0


class UpdateTransform(NamedTuple):
    """What a node does to each user's change before the sum. No `clip` means no limit.

    A change is multiplied by its user's scale, if there are `scales`, and its parameters are then
    cut down to the norm `clip`.
    """

    scales: NDArray[np.float64] | None = None
    clip: float = 0.0
    wants_norms: bool = False

    @property
    def is_idle(self) -> bool:
        return self.scales is None and not (self.clip or self.wants_norms)


class Scores(NamedTuple):
    """Each user's mean loss, and their value of each metric by its name."""

    losses: NDArray[np.float64]
    metrics: dict[str, NDArray[np.float64]]

    @property
    def errors(self) -> NDArray[np.float64]:
        return self.metrics["error"]

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """Join the scores of consecutive groups of users."""
        names = parts[0].metrics
        metrics = {name: np.concatenate([it.metrics[name] for it in parts]) for name in names}
        return cls(np.concatenate([it.losses for it in parts]), metrics)


class CohortUpdate(NamedTuple):
    """The weighted sum of users' changes to the model, or else one row of changes per user.

    Users whose change is not finite are marked as failed, and count as zeros. All of it may
    still be on the GPU. `norms` are those of each user's change, if they were asked for.
    """

    change: ModelState
    failed: Any
    norms: Any = None

    @classmethod
    def joined(cls, parts: Sequence["CohortUpdate"], summed: bool) -> "CohortUpdate":
        """Join the updates of consecutive groups of users."""
        if len(parts) == 1:
            return parts[0]
        change = ModelState.joined([part.change for part in parts], summed)
        join = library_of(parts[0].failed).concatenate
        norms = None if parts[0].norms is None else join([part.norms for part in parts])
        return cls(change, join([part.failed for part in parts]), norms)
