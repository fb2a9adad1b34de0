"""Which examples each user sees at each step. Every training path reads this one schedule."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedrobust._util.indices import Indices, concatenated_ranges
from fedrobust._util.randomness import Keys, fold_in, shuffled_ranges
from fedrobust.training.local_step import LocalStep


class Personal(NamedTuple):
    """How users differ besides their examples, with a row for each, on the training device.

    Attributes:
        parameters: How far from the round's model each starts. Changes still count from the model.
        buffers: Likewise, in float64. Given with `parameters`, or not at all.
        corrections: What is added to each of their gradients.
    """

    parameters: Tensor | None = None
    buffers: Tensor | None = None
    corrections: Tensor | None = None

    def select(self, users: Any) -> "Personal":
        return Personal._make(None if rows is None else rows[users] for rows in self)


@dataclass(frozen=True)
class Schedule:
    """A cohort's batches: user after user, and for each user in the order of their steps.

    Attributes:
        rows: One batch a line. A short batch repeats its first row, so that padding never
            brings in another user's data.
        counts: The real examples in each batch.
        steps: The batches of each user.
        keys: Each user's key for this round, for the model's own randomness.
        step: What each batch's gradient does to the parameters.
        shared: What the server has worked out for the local objective.
        personal: Where each user starts, and their correction.
    """

    rows: Indices
    counts: Indices
    steps: Indices
    keys: Keys
    step: LocalStep
    shared: NDArray[Any] | None = None
    personal: Personal = Personal()  # noqa: RUF009

    @property
    def first_batches(self) -> Indices:
        return np.cumsum(self.steps) - self.steps

    def example_rates(self) -> NDArray[np.float32]:
        """Return the factor of each example's gradient in its step: 0 for padding."""
        counts = self.counts[:, None]
        real = np.arange(self.rows.shape[1]) < counts
        return np.where(real, self.step.lr / counts, 0).astype(np.float32)

    def cut_short(self, steps: Indices) -> "Schedule":
        """Keep only each user's first steps."""
        kept = concatenated_ranges(self.first_batches, steps)
        return replace(self, rows=self.rows[kept], counts=self.counts[kept], steps=steps)

    def select(self, users: Indices) -> "Schedule":
        """Keep only the users at these positions."""
        steps = self.steps[users]
        kept = concatenated_ranges(self.first_batches[users], steps)
        rows, counts = self.rows[kept], self.counts[kept]
        return replace(self, rows=rows, counts=counts, steps=steps, keys=self.keys[users])


def shuffled_epochs(
    starts: Indices, sizes: Indices, keys: Keys, *, epochs: int, batch_size: int, step: LocalStep
) -> Schedule:
    """Shuffle each user's rows afresh for every epoch, keeping the short last batch."""
    epoch_keys = fold_in(keys[:, None], np.arange(epochs)).ravel()
    epoch_starts, epoch_sizes = np.repeat(starts, epochs), np.repeat(sizes, epochs)
    shuffled = shuffled_ranges(epoch_sizes, epoch_keys) + np.repeat(epoch_starts, epoch_sizes)

    batches = (epoch_sizes + batch_size - 1) // batch_size
    done = concatenated_ranges(np.zeros_like(batches), batches) * batch_size
    remaining = np.repeat(epoch_sizes, batches) - done
    counts = np.minimum(remaining, batch_size)
    real = np.arange(batch_size) < counts[:, None]
    rows = shuffled[np.cumsum(counts) - counts].repeat(batch_size).reshape(real.shape)
    rows[real] = shuffled
    return Schedule(rows, counts, batches[::epochs] * epochs, keys, step)
