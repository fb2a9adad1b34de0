"""What a finished run has to show: its summary, and its columns user by user."""

from dataclasses import asdict
from typing import Any

import numpy as np

from fedrobust._util.arrays import Arrays
from fedrobust.data.split import TEST, VALIDATION
from fedrobust.flower.constant import prediction_of, score_constant
from fedrobust.flower.participants import Participants
from fedrobust.metrics.summary import error_statistics, metric_statistics
from fedrobust.results.history import History
from fedrobust.settings import FEW_USERS
from fedrobust.simulation.naming import describe
from fedrobust.simulation.plan import RunSpec
from fedrobust.training.requests import Scores

# By the name of each split that has users.
SplitScores = dict[str, Scores]


def user_columns(participants: Participants, scores: SplitScores) -> Arrays:
    """Return the columns of `users.csv`."""
    splits = [participants.splits[name] for name in scores]
    positions, joined = (
        np.concatenate([it.users for it in splits]),
        Scores.joined([*scores.values()]),
    )
    columns = {
        "user": participants.nodes.users[positions],
        "split": np.repeat(list(scores), [len(split.users) for split in splits]),
        "examples": np.concatenate([split.sizes for split in splits]),
        "loss": joined.losses,
        "error": joined.errors,
        **joined.metrics,
    }
    order = np.argsort(positions, kind="stable")
    return {name: column[order] for name, column in columns.items()}


def summary_of(
    spec: RunSpec, participants: Participants, scores: SplitScores, history: History
) -> dict[str, Any]:
    return {
        "strategy": spec.label,
        "seed": spec.settings.seed,
        "rounds": len(history),
        "metric": participants.metrics[0].name,
        **_held_out_statistics(participants, scores),
        "constant": _constant(
            participants, [name for name in scores if name in (TEST, VALIDATION)]
        ),
        "seconds_per_round": float(np.median(history["seconds"])),
        "users_failed": sum(history["users_failed"]),
        "users_dropped": sum(history["users_dropped"]),
        "best_round": None,
        "dataset": participants.nodes.dataset,
        "task": participants.nodes.task,
        "aggregator": describe(spec.strategy),
        "training_path": participants.training_path,
        "settings": asdict(spec.settings),
    }


def _held_out_statistics(participants: Participants, scores: SplitScores) -> dict[str, Any]:
    def of(split: Scores) -> dict[str, Any]:
        metrics = participants.metrics
        by_name = {it.name: metric_statistics(split.metrics[it.name], it) for it in metrics}
        return {**error_statistics(split.errors), "metrics": by_name}

    validation = {VALIDATION: of(scores[VALIDATION])} if VALIDATION in scores else {}
    return of(scores[TEST]) | validation


def _constant(participants: Participants, splits: list[str]) -> dict[str, Any]:
    answer, scores = score_constant(participants, splits)
    nodes, tested = participants.nodes, participants.splits[TEST].users
    summary = {"prediction": prediction_of(answer, nodes.task)}
    summary |= _held_out_statistics(participants, scores)
    if len(tested) < FEW_USERS:
        users = nodes.users[tested].astype(str).tolist()
        summary["by_user"] = {
            name: dict(zip(users, np.where(np.isfinite(it), it, None).tolist(), strict=True))  # type: ignore[call-overload]
            for name, it in scores[TEST].metrics.items()
        }
        summary["errors"] = summary["by_user"]["error"]
    return summary
