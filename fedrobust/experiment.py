"""One training run on any set of Flower nodes, simulated or deployed."""

import copy
from dataclasses import asdict

import numpy as np
from rich.progress import MofNCompleteColumn
from torch import nn

from fedrobust.aggregators.base import Aggregator
from fedrobust.aggregators.spec import describe
from fedrobust.data.split import TEST
from fedrobust.flower.nodes import Nodes
from fedrobust.flower.protocol import decode, encode
from fedrobust.flower.rounds import RoundReport
from fedrobust.flower.strategy import RobustStrategy, diverged
from fedrobust.models.state import ModelState, read_state, write_state
from fedrobust.results.result import Result
from fedrobust.results.statistics import error_statistics
from fedrobust.settings import Settings
from fedrobust.terminal import notices, progress_bar


def run_experiment(
    nodes: Nodes,
    module: nn.Module,
    aggregator: Aggregator,
    settings: Settings,
    *,
    label: str,
    progress: bool,
    announce_path: bool,
) -> Result:
    """Train a copy of `module`, and score it on every user."""
    history: list[dict[str, object]] = []
    bar = progress_bar(MofNCompleteColumn(), visible=progress)

    def record(report: RoundReport) -> None:
        timing = {"dataset": nodes.dataset, "round": report.round, "seconds": report.seconds}
        history.append(timing | dict(report.metrics))
        bar.advance(task)

    strategy = RobustStrategy(aggregator, settings, nodes, [record])
    if announce_path:
        notices.print(f"Training path: {strategy.training_path}")
    with bar:
        task = bar.add_task(f"{label}, seed {settings.seed}", total=settings.rounds)
        arrays = strategy.start(nodes.grid, encode(**read_state(module)._asdict())).arrays
        scores = strategy.score(arrays, np.arange(len(nodes.users)))
    if not np.isfinite(scores.losses).any():
        raise diverged(settings.rounds)

    model = copy.deepcopy(module).cpu().eval()
    write_state(model, decode(ModelState, arrays))
    rounds = {key: np.array([row[key] for row in history]) for key in history[0]}
    failures = int(rounds["users_failed"].sum())
    if failures:
        notices.print(
            f"{label}: left out {failures:,} NaN or infinite losses or updates", style="yellow"
        )
    summary = {
        "strategy": label,
        "seed": settings.seed,
        "rounds": settings.rounds,
        **error_statistics(scores.errors[strategy.splits == TEST]),
        "seconds_per_round": float(np.median(rounds["seconds"])),
        "users_failed": failures,
        "dataset": nodes.dataset,
        "aggregator": describe(aggregator),
        **asdict(settings),
        "training_path": strategy.training_path,
    }
    users = {
        "strategy": np.full(len(nodes.users), label),
        "seed": np.full(len(nodes.users), settings.seed),
        "user": nodes.users,
        "split": strategy.splits,
        "examples": nodes.sizes,
        "loss": scores.losses,
        "error": scores.errors,
    }
    return Result(model, strategy.scaling, summary, users, rounds)
