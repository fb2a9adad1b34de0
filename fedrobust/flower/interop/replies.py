"""The training replies of ordinary Flower clients, as flat changes to the arrays that were sent.

As in Flower's `FedAvg`, the replies decide which arrays the model has, and their shapes and types.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedrobust.errors import InputError

NamedArrays = dict[str, NDArray[Any]]


class TrainReply(NamedTuple):
    message: Message
    size: float
    loss: float
    arrays: NamedArrays

    @property
    def node(self) -> int:
        return self.message.metadata.src_node_id


def metric(reply: Message, key: str) -> float:
    records = reply.content.metric_records.values()
    metrics = {name: value for record in records for name, value in record.items()}
    value = metrics.get(key)
    if not isinstance(value, int | float):
        raise InputError(
            f"the reply of node {reply.metadata.src_node_id} has no number under the metric "
            f"{key!r}; its metrics are: {', '.join(metrics) or 'none'}"
        )
    return value


def read_reply(reply: Message, size_key: str, loss_key: str | None) -> TrainReply:
    node, records = reply.metadata.src_node_id, list(reply.content.array_records.values())
    if len(records) != 1:
        raise InputError(f"node {node} must reply with one ArrayRecord; it sent {len(records)}")
    arrays = {name: array.numpy() for name, array in records[0].items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biufc":
            raise InputError(f"node {node} sent {name!r} as {array.dtype}, which has no average")
    loss = metric(reply, loss_key) if loss_key else 0.0
    return TrainReply(reply, metric(reply, size_key), loss, arrays)


class Baseline:
    """What the replies' changes are measured from: the array that was sent, or else zero.

    Attributes:
        steppable: The arrays that a server optimiser can move: floats that were sent, and finite.
    """

    def __init__(self, sent: NamedArrays, replies: Sequence[TrainReply]) -> None:
        _require_same_shapes(replies)
        self.shapes = {name: array.shape for name, array in replies[0].arrays.items()}
        self.steppable: set[str] = set()
        self._types: dict[str, np.dtype[Any]] = {}
        self._before: NamedArrays = {}
        for name, shape in self.shapes.items():
            arrays = [reply.arrays[name] for reply in replies]
            self._types[name] = dtype = np.result_type(*{array.dtype for array in arrays})
            before, wide = sent.get(name), np.result_type(dtype, np.float32)
            if (
                before is not None
                and before.shape == shape
                and np.can_cast(before, wide, "same_kind")
            ):
                if dtype.kind in "fc" and np.isfinite(before).all():
                    self.steppable.add(name)
            else:
                # An infinity that all nodes share, as in an attention mask, is not divergence.
                shared = np.logical_and.reduce([np.isinf(array) for array in arrays])
                before = np.where(shared, arrays[0], 0)
            self._before[name] = self._numbers(name, before)

    def is_finite(self, reply: TrainReply) -> bool:
        """Say whether the reply has no NaN or infinity but those that the model already had."""
        for name, before in self._before.items():
            after = self._numbers(name, reply.arrays[name])
            unchanged = (after == before) | (np.isnan(after) & np.isnan(before))
            if not (np.isfinite(after) | unchanged).all():
                return False
        return math.isfinite(reply.size + reply.loss)

    def flat(self, names: Sequence[str], arrays: NamedArrays | None = None) -> NDArray[Any]:
        """Join these arrays of a reply, or of the baseline, with zero for what is not finite."""
        parts = [self._numbers(it, arrays[it]) if arrays else self._before[it] for it in names]
        joined = np.concatenate(parts) if parts else np.empty(0, np.float32)
        return np.where(np.isfinite(joined), joined, 0)

    def named(
        self, names: Sequence[str], flat: NDArray[Any], replies: Sequence[TrainReply]
    ) -> NamedArrays:
        """Undo `flat`. A NaN or infinity stays for as long as any of these replies keeps it."""
        ends = np.cumsum([self._before[name].size for name in names], dtype=int)
        arrays = {}
        for name, part in zip(names, np.split(flat, ends)[:-1], strict=True):
            before, dtype = self._before[name], self._types[name]
            if not np.isfinite(before).all():
                finite = [np.isfinite(self._numbers(name, it.arrays[name])) for it in replies]
                part = np.where(np.all(finite, axis=0), part, before)
            if dtype.kind not in "fc":
                part = part.round()
            arrays[name] = part.astype(np.empty(0, dtype).real.dtype).view(dtype)
        return {name: array.reshape(self.shapes[name]) for name, array in arrays.items()}

    def _numbers(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Flatten to floats of at least 32 bits, two for each complex number."""
        wide = np.ravel(array).astype(np.result_type(self._types[name], np.float32), copy=False)
        return wide.view(wide.real.dtype)


def _require_same_shapes(replies: Sequence[TrainReply]) -> None:
    first, *others = replies
    for reply in others:
        for name in sorted(first.arrays.keys() | reply.arrays.keys()):
            one, other = (
                f"shape {it.arrays[name].shape}" if name in it.arrays else "no such array"
                for it in (first, reply)
            )
            if one != other:
                raise InputError(
                    f"all nodes must reply with the same arrays, but for {name!r}, "
                    f"node {first.node} has {one} and node {reply.node} has {other}"
                )
