"""The one round loop, over Flower's Strategy interface."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy


@dataclass(frozen=True)
class RoundReport:
    """A finished round. `seconds` covers all of its training and none of its evaluation."""

    round: int
    seconds: float
    arrays: ArrayRecord
    metrics: MetricRecord


Callback = Callable[[RoundReport], object]


def run_rounds(
    strategy: Strategy,
    grid: Grid,
    arrays: ArrayRecord,
    rounds: Iterable[int],
    callbacks: Sequence[Callback] = (),
    *,
    timeout: float | None = None,
) -> Result:
    """Run the given round numbers, starting from `arrays`, and report each to the callbacks."""
    result = Result(arrays)
    for number in rounds:
        started = time.perf_counter()
        messages = strategy.configure_train(number, result.arrays, ConfigRecord(), grid)
        replies = grid.send_and_receive(messages, timeout=timeout)
        updated, metrics = strategy.aggregate_train(number, replies)
        seconds = time.perf_counter() - started
        if updated is not None:
            result.arrays = updated
        if metrics is not None:
            result.train_metrics_clientapp[number] = metrics

        if checks := list(strategy.configure_evaluate(number, result.arrays, ConfigRecord(), grid)):
            replies = grid.send_and_receive(checks, timeout=timeout)
            if (scores := strategy.aggregate_evaluate(number, replies)) is not None:
                result.evaluate_metrics_clientapp[number] = scores
        for callback in callbacks:
            callback(RoundReport(number, seconds, result.arrays, metrics or MetricRecord()))
    return result
