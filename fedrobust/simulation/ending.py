"""What a finished run has to show: its summary, and its columns user by user."""

from dataclasses import asdict
from typing import Any

import numpy as np

from fedrobust._util.arrays import Arrays
from fedrobust.data.columns import group_by_user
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
    if participants.nodes.user_groups is not None:
        columns["group"] = participants.nodes.user_groups[positions]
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
        **held_out_statistics(participants, scores),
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


def held_out_statistics(participants: Participants, scores: SplitScores) -> dict[str, Any]:
    """Return the test split's, with those of validation inside."""
    statistics = _statistics(participants, TEST, scores[TEST])
    if VALIDATION in scores:
        statistics[VALIDATION] = _statistics(participants, VALIDATION, scores[VALIDATION])
    return statistics


def weight_columns(participants: Participants, tally: Arrays) -> Arrays:
    """Return the columns of `weights.csv`."""
    training = participants.training
    columns = {"user": participants.nodes.users[training.users], "examples": training.sizes} | tally
    if participants.settings.corrupt:
        columns["corrupt"] = participants.is_corrupt[training.users].astype(np.int64)
    return columns


def corrupt_shares(participants: Participants, tally: Arrays) -> dict[str, Any]:
    """The share of the weight is None for a strategy that does not tell its weights."""
    is_corrupt = participants.is_corrupt[participants.training.users]
    weights = tally.get("weight", np.zeros(0))
    return {
        "users": int(is_corrupt.sum()),
        "share_of_users": float(is_corrupt.mean()),
        "share_of_weight": float(weights @ is_corrupt / weights.sum()) if weights.any() else None,
    }


def _statistics(participants: Participants, split: str, scores: Scores) -> dict[str, Any]:
    def of(members: Any) -> dict[str, Any]:
        metrics = participants.metrics
        return {it.name: metric_statistics(scores.metrics[it.name][members], it) for it in metrics}

    statistics: dict[str, Any] = {**error_statistics(scores.errors), "metrics": of(slice(None))}
    if participants.nodes.user_groups is None:
        return statistics
    names, offsets, order = group_by_user(
        participants.nodes.user_groups[participants.splits[split].users]
    )
    members = np.split(np.arange(offsets[-1])[order], offsets[1:-1])
    groups = statistics["groups"] = dict(zip(names.tolist(), map(of, members), strict=True))
    leading = participants.metrics[0]
    means = {name: it[leading.name]["mean"] for name, it in groups.items()}
    if defined := {name: mean for name, mean in means.items() if mean is not None}:
        worst = (min if leading.higher_is_better else max)(defined, key=defined.__getitem__)
        statistics["worst_group"] = {"name": worst, "mean": defined[worst]}
    return statistics


def _constant(participants: Participants, splits: list[str]) -> dict[str, Any] | None:
    if participants.settings.is_private:  # it would take exact counts of the training labels
        return None
    answer, scores = score_constant(participants, splits)
    nodes, tested = participants.nodes, participants.splits[TEST].users
    summary = {"prediction": prediction_of(answer, nodes.task)}
    summary |= held_out_statistics(participants, scores)
    if len(tested) < FEW_USERS:
        users = nodes.users[tested].astype(str).tolist()
        summary["by_user"] = {
            name: dict(zip(users, np.where(np.isfinite(it), it, None).tolist(), strict=True))  # type: ignore[call-overload]
            for name, it in scores[TEST].metrics.items()
        }
        summary["errors"] = summary["by_user"]["error"]
    return summary
