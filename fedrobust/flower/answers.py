"""Puts the nodes' replies together, in the order of the users who were asked."""

from collections.abc import Sequence

import numpy as np

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import is_on_device, to_host
from fedrobust._util.indices import Indices
from fedrobust.flower.nodes import Request
from fedrobust.flower.protocol import Reply
from fedrobust.metrics.base import Metric
from fedrobust.training.requests import CohortUpdate, Scores


def read_scores(
    replies: list[Reply],
    members: list[Indices],
    record: str,
    metrics: Sequence[Metric],
    errors_are_shares: bool,
) -> Scores:
    names = ["loss", *(metric.name for metric in metrics)]
    columns = {name: np.empty(sum(map(len, members))) for name in names}
    for users, reply in zip(members, replies, strict=True):
        if not len(users):
            continue
        for name, column in columns.items():
            column[users] = reply.array(record, name, users.shape)
        errors = columns["error"][users] if "error" in columns else np.zeros(0)
        if (errors < 0).any() or (errors_are_shares and not (errors <= 1).all()):
            raise reply.fault("has an impossible error")
    return Scores(columns.pop("loss"), columns)


def read_changes(
    request: Request, replies: list[Reply], model: ModelState, summed: bool, has_norms: bool
) -> CohortUpdate:
    """Add up the nodes' sums in their fixed order, or gather their rows."""
    failed = np.zeros(sum(map(len, request.members)), bool)
    changes, senders, norms = [], [], np.zeros(len(failed)) if has_norms else None
    for members, reply in zip(request.members, replies, strict=True):
        rows = () if summed else members.shape
        parameters = reply.array("change", "parameters", (*rows, len(model.parameters)))
        buffers = reply.array("change", "buffers", (*rows, len(model.buffers)))
        # From a GPU, this is the one wait and the one transfer that training takes.
        failed[members] = to_host(reply.array("outcome", "failed", members.shape, "b"))
        if norms is not None:
            norms[members] = to_host(reply.array("outcome", "norms", members.shape))
        if not is_on_device(parameters):  # which only this process's own node can leave there
            failed[members] |= ~(np.isfinite(parameters).all(-1) & np.isfinite(buffers).all(-1))
        if not failed[members].all():
            changes.append(ModelState(parameters, buffers))
            senders.append(members)
    if not changes:
        return CohortUpdate(model, failed, norms)
    total = ModelState.joined(changes, summed)
    if summed:
        return CohortUpdate(total, failed, norms)
    # The rows come node by node. Keep those of the survivors, in the order of the users.
    owners = np.concatenate(senders)
    order = owners.argsort()
    kept = order[~failed[owners[order]]]
    if not np.array_equal(kept, np.arange(len(owners))):
        total = ModelState._make(part[kept] for part in total)
    return CohortUpdate(total, failed, norms)
