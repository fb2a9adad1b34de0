"""What a constant prediction scores: the least that a model must beat."""

from typing import Any

import numpy as np

from fedrobust.aggregators.base import Vector
from fedrobust.data.split import TEST, TRAIN, VALIDATION, Split
from fedrobust.flower.nodes import Nodes
from fedrobust.flower.references import refer_to
from fedrobust.metrics.summary import error_statistics
from fedrobust.settings import FEW_USERS


def score_constant(nodes: Nodes, splits: dict[str, Split]) -> dict[str, Any]:
    """Predict the training split's commonest class, or its median target, for everyone."""
    prediction = _best_constant(nodes, splits[TRAIN])
    errors = _errors(nodes, splits[TEST], prediction)
    scores: dict[str, Any] = {"prediction": prediction, **error_statistics(errors)}
    if len(errors) < FEW_USERS:
        users = nodes.users[splits[TEST].users].astype(str)
        scores["errors"] = dict(zip(users.tolist(), errors.tolist(), strict=True))
    if len(splits[VALIDATION].users):
        scores[VALIDATION] = error_statistics(_errors(nodes, splits[VALIDATION], prediction))
    return scores


def _best_constant(nodes: Nodes, training: Split) -> float:
    # Medians do not add up, so replicas must not share this out. Nodes that hold different users
    # give the median of their medians.
    replies = nodes.exchange(nodes.request("query.targets", training, shared_out=False))
    values = [reply.array("targets", "values", None, "if") for reply in replies]
    counts = [
        reply.array("targets", "counts", theirs.shape, "i")
        for reply, theirs in zip(replies, values, strict=True)
    ]
    targets, weights = np.concatenate(values), np.concatenate(counts)
    if not weights.any():  # every node has withheld them
        return 0
    if nodes.classes:
        return int(np.bincount(targets, weights).argmax())
    return float(np.quantile(targets, 0.5, weights=weights, method="inverted_cdf"))


def _errors(nodes: Nodes, split: Split, prediction: float) -> Vector:
    request = nodes.request("query.constant", split, constant=refer_to(prediction=prediction))
    errors = np.empty(len(split.users))
    for members, reply in zip(request.members, nodes.exchange(request), strict=True):
        errors[members] = reply.array("scores", "errors", members.shape)
    return errors
