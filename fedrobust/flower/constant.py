"""The best constant prediction: the least that a model must beat."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fedrobust.aggregators.base import Vector
from fedrobust.data.labels import MULTILABEL, REGRESSION
from fedrobust.data.split import Split
from fedrobust.flower.nodes import Nodes
from fedrobust.flower.participants import Participants
from fedrobust.settings import SHARED_SETTINGS
from fedrobust.training.requests import Scores

# Keeps the loss finite for a class that only held-out users have.
EXAMPLES_OF_AN_UNSEEN_CLASS = 0.5

# Runs that are compared share their split, and so these.
_scores: WeakKeyDictionary[Nodes, dict[tuple[Any, ...], "ConstantScores"]] = WeakKeyDictionary()


class ConstantScores(NamedTuple):
    """The `answer` is logits or amounts. `scores` fills up split by split."""

    answer: Vector
    scores: dict[str, Scores]


def score_constant(participants: Participants, splits: list[str]) -> ConstantScores:
    """Answer with the training split's frequencies of classes, or its medians, for everyone."""
    known = _scores.setdefault(participants.nodes, {})
    key = tuple(getattr(participants.settings, name) for name in SHARED_SETTINGS)
    key += participants.settings.corrupt, participants.settings.is_private
    key += tuple(metric.name for metric in participants.metrics)
    if key not in known:
        known[key] = ConstantScores(_best_answer(participants.nodes, participants.training), {})
    answer, scores = known[key]
    for name in splits:
        if name not in scores:
            scores[name] = participants.score_constant(answer, participants.splits[name])
    return ConstantScores(answer, {name: scores[name] for name in splits})


def prediction_of(answer: Vector, task: str) -> Any:
    """Return a class, an amount, or a list with one for each label or amount."""
    if task == REGRESSION:
        return answer.squeeze().tolist()
    return (answer > 0).astype(int).tolist() if task == MULTILABEL else int(answer.argmax())


def _best_answer(nodes: Nodes, training: Split) -> Vector:
    # Medians do not add up, so replicas must not share this out. Nodes that hold different users
    # give the median of their medians.
    replies = nodes.exchange(nodes.request("query.targets", training, shared_out=False))
    if nodes.task in (REGRESSION, MULTILABEL):
        shape = nodes.target_shape or (1,)
        typical = np.stack([it.array("targets", "values", shape) for it in replies]).astype(float)
        weights = np.concatenate([it.array("targets", "counts", (1,), "i") for it in replies])
        if not weights.any():  # every node has withheld them
            return np.zeros(shape)
        if nodes.task == REGRESSION:
            return np.quantile(typical, 0.5, axis=0, weights=weights, method="inverted_cdf")
        positives = weights @ typical
        return _log_of(positives) - _log_of(weights.sum() - positives)

    counts = np.zeros(max(nodes.classes, 2))
    for reply in replies:
        classes = reply.array("targets", "values", None, "i")
        if not ((classes >= 0) & (classes < len(counts))).all():
            raise reply.fault("counts a class that no node has")
        np.add.at(counts, classes, reply.array("targets", "counts", classes.shape, "i"))
    return _log_of(counts) - _log_of(counts.sum())


def _log_of(counts: Vector) -> Vector:
    return np.log(np.maximum(counts, EXAMPLES_OF_AN_UNSEEN_CLASS))
