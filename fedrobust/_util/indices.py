"""Positions of users and rows, and how they are joined and dealt out."""

import heapq

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def concatenated_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Join `arange(start, start + length)` for each pair, without a Python loop."""
    before = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - before, lengths)


def deal_by_size(sizes: Indices, shards: int) -> Indices:
    """Give each user, largest first, to the shard with the fewest examples so far."""
    dealt = np.zeros(len(sizes), np.int64)
    if shards > 1:
        loads = [(0, shard) for shard in range(shards)]
        for user in np.argsort(-sizes, kind="stable").tolist():
            load, shard = loads[0]
            dealt[user] = shard
            heapq.heapreplace(loads, (load + int(sizes[user]), shard))
    return dealt
