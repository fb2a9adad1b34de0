"""Deals users end to end into a fixed number of rows, so that every step has the same shape."""

from typing import NamedTuple

import numpy as np

from fedrobust._util.indices import Indices, concatenated_ranges, deal_by_size

IDLE = -1


class Deal(NamedTuple):
    """Which batch each row takes at each moment, and where and when each user takes their last."""

    batches: Indices
    rows: Indices
    last_moments: Indices


def deal(steps: Indices, first_batches: Indices, width: int) -> Deal:
    """A row that has run out of users takes the batch `IDLE`."""
    rows = deal_by_size(steps, width)
    loads = np.bincount(rows, steps, width).astype(np.int64)
    by_row = np.argsort(rows, kind="stable")
    ends = np.empty_like(steps)
    ends[by_row] = steps[by_row].cumsum() - (loads.cumsum() - loads)[rows[by_row]]
    batches = np.full((loads.max(), width), IDLE)
    moments = concatenated_ranges(ends - steps, steps)
    batches[moments, np.repeat(rows, steps)] = concatenated_ranges(first_batches, steps)
    return Deal(batches, rows, ends - 1)
