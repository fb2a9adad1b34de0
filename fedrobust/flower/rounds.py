"""The one round loop, over Flower's Strategy interface."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy


@dataclass(frozen=True)
class FinishedRound:
    """A finished round. `seconds` covers all of its training and none of its evaluation."""

    round: int
    seconds: float
    arrays: ArrayRecord
    metrics: dict[str, Any]


Callback = Callable[[FinishedRound], object]


def run_rounds(
    strategy: Strategy,
    grid: Grid,
    arrays: ArrayRecord,
    rounds: Iterable[int],
    callbacks: Sequence[Callback] = (),
    *,
    timeout: float | None = None,
) -> ArrayRecord:
    """Run the given round numbers, starting from `arrays`, and report each to the callbacks."""
    for number in rounds:
        started = time.perf_counter()
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        replies = grid.send_and_receive(messages, timeout=timeout)
        updated, training = strategy.aggregate_train(number, replies)
        seconds, metrics = time.perf_counter() - started, dict(training or {})
        arrays = arrays if updated is None else updated
        if checks := list(strategy.configure_evaluate(number, arrays, ConfigRecord(), grid)):
            replies = grid.send_and_receive(checks, timeout=timeout)
            metrics |= strategy.aggregate_evaluate(number, replies) or {}
        for callback in callbacks:
            callback(FinishedRound(number, seconds, arrays, metrics))
    return arrays
