"""The rows of the users that a node holds, and the statistics that need no model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.indices import Indices
from fedrobust._util.randomness import user_keys
from fedrobust.data.federation import Federation
from fedrobust.data.labels import MULTILABEL, REGRESSION
from fedrobust.data.scaling import Totals, take_totals
from fedrobust.data.split import ExampleRange
from fedrobust.models.loss import Loss

ROWS_PER_PIECE = 1 << 19


class HostedUsers:
    """Users are addressed by their position in the node's federation."""

    def __init__(self, federation: Federation) -> None:
        self._federation, self.keys = federation, user_keys(federation.users)

    def rows(self, users: Indices, example_range: ExampleRange) -> tuple[Indices, Indices]:
        """Return these users' rows, user after user, and how many each has."""
        return example_range.rows(self._federation, users, self.keys[users])

    def pieces(
        self, users: Indices, example_range: ExampleRange
    ) -> Iterator[tuple[Indices, Indices]]:
        """Yield rows and sizes a few users at a time, so that memory does not grow with them."""
        turns = self._federation.sizes[users].cumsum() // ROWS_PER_PIECE
        for group in np.split(users, np.flatnonzero(np.diff(turns)) + 1):
            yield self.rows(group, example_range)

    def count(self, users: Indices, example_range: ExampleRange) -> int:
        return sum(len(rows) for rows, _ in self.pieces(users, example_range))

    def totals(self, users: Indices, example_range: ExampleRange) -> Totals:
        pieces = self.pieces(users, example_range)
        return take_totals(self._federation, (rows for rows, _ in pieces))

    def typical_targets(
        self, users: Indices, example_range: ExampleRange, loss: Loss
    ) -> tuple[NDArray[Any], Indices]:
        """Return the classes with their counts; or the medians or shares, with the count of all."""
        labels, task = self._federation.labels, self._federation.task
        targets = np.concatenate([labels[rows] for rows, _ in self.pieces(users, example_range)])
        if task not in (REGRESSION, MULTILABEL):
            return np.unique(targets[loss.counts(targets)], return_counts=True)
        if not len(targets):
            return np.zeros(labels[0].size), np.zeros(1, np.int64)
        typical = np.median(targets, axis=0) if task == REGRESSION else targets.mean(axis=0)
        return np.atleast_1d(typical), np.array([len(targets)])
