"""Replays training steps as CUDA graphs, so that a step costs the host one launch."""

import bisect
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from fedrobust.training.paths.batched import Step


class GraphedStep:
    """Runs `step` for any number of users with one graph per power of two, all captured up front.

    Spare places get example rates of zero, which leave their parameters alone. The learning rate
    is part of those rates, so neither it nor the cohort's size causes a new capture.
    """

    def __init__(self, step: Step, capacity: int, batch_size: int, device: torch.device) -> None:
        self._step = step
        self._rows = torch.zeros(capacity, batch_size, dtype=torch.int64, device=device)
        self._rates = torch.zeros(capacity, batch_size, device=device)
        self._sizes = sorted(
            {min(1 << power, capacity) for power in range(capacity.bit_length() + 1)}
        )
        self._replays: list[Callable[[], None]] = [partial(self._run, size) for size in self._sizes]
        if device.type == "cuda":
            # Graphs can share memory because none leaves a result in it. Largest first, so that
            # the others fit into its blocks.
            pool = torch.cuda.graph_pool_handle()
            with _no_collection():
                self._replays = [_capture(run, pool) for run in self._replays[::-1]][::-1]

    def __call__(self, rows: torch.Tensor, rates: torch.Tensor) -> None:
        users = len(rows)
        self._rows[:users] = rows
        self._rates[:users] = rates
        self._replays[bisect.bisect_left(self._sizes, users)]()

    def _run(self, users: int) -> None:
        self._step(self._rows[:users], self._rates[:users])
        self._rates.zero_()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Free an earlier run's graphs now, because freeing one during a capture aborts it."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture(run: Callable[[], None], pool: "torch.cuda._POOL_HANDLE") -> Callable[[], None]:
    # Compilation and libraries' first-call set-up cannot be captured, so they happen here.
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        run()
        run()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream, which a capture that fails does not.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool=pool):
        run()
    return graph.replay
