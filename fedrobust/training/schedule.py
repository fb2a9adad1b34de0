"""Which examples each user sees at each step. Every training path reads this one schedule."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.federation import Indices, concatenated_ranges
from fedrobust.randomness import Keys, fold_in


@dataclass(frozen=True)
class Schedule:
    """A cohort's batches: user after user, and for each user in the order of their steps.

    Attributes:
        rows: One batch a line. A short batch repeats its first row, so that padding never
            brings in another user's data.
        counts: The real examples in each batch.
        steps: The batches of each user.
        keys: Each user's key for this round, for the model's own randomness.
        lr: The rate of plain SGD on each batch's mean loss.
    """

    rows: Indices
    counts: Indices
    steps: Indices
    keys: Keys
    lr: float

    @property
    def first_batches(self) -> Indices:
        return np.cumsum(self.steps) - self.steps

    def example_rates(self) -> NDArray[np.float32]:
        """Return the factor of each example's gradient in its step: 0 for padding."""
        counts = self.counts[:, None]
        return np.where(np.arange(self.rows.shape[1]) < counts, self.lr / counts, 0).astype(
            np.float32
        )


def shuffled_epochs(
    starts: Indices, sizes: Indices, keys: Keys, *, epochs: int, batch_size: int, lr: float
) -> Schedule:
    """Shuffle each user's rows afresh for every epoch, keeping the short last batch."""
    epoch_keys = fold_in(keys[:, None], np.arange(epochs)).ravel()
    epoch_starts, epoch_sizes = np.repeat(starts, epochs), np.repeat(sizes, epochs)
    zeros = np.zeros_like(epoch_sizes)

    # One sort shuffles every epoch of every user: the epoch in the high bits, chance below.
    within = concatenated_ranges(zeros, epoch_sizes)
    chance = fold_in(np.repeat(epoch_keys, epoch_sizes), within) >> np.uint64(24)
    epoch = np.repeat(np.arange(len(epoch_sizes), dtype=np.uint64), epoch_sizes)
    order = np.argsort(epoch << np.uint64(40) | chance)
    shuffled = within[order] + np.repeat(epoch_starts, epoch_sizes)

    batches = -(-epoch_sizes // batch_size)
    remaining = np.repeat(epoch_sizes, batches) - concatenated_ranges(zeros, batches) * batch_size
    counts = np.minimum(remaining, batch_size)
    columns = np.arange(batch_size)
    picks = (np.cumsum(counts) - counts)[:, None] + columns * (columns < counts[:, None])
    return Schedule(shuffled[picks], counts, batches[::epochs] * epochs, keys, lr)
