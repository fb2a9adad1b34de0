"""Fits the scaling of inputs and amounts to the totals that nodes send."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fedrobust.data.scaling import NONE, Scaling, Totals, amounts, fit_scaling, public_scaling
from fedrobust.data.split import Split
from fedrobust.errors import FedrobustError
from fedrobust.flower.nodes import Nodes
from fedrobust.settings import SHARED_SETTINGS, Settings

# Runs that are compared share their split, and so their scaling.
_scalings: WeakKeyDictionary[Nodes, dict[tuple[Any, ...], Scaling]] = WeakKeyDictionary()


def agreed_scaling(nodes: Nodes, settings: Settings, training: Split) -> Scaling:
    known = _scalings.setdefault(nodes, {})
    key = (*(getattr(settings, name) for name in SHARED_SETTINGS), settings.is_private)
    if key not in known:
        known[key] = _fit(nodes, training, settings.is_private)
    return known[key]


def _fit(nodes: Nodes, training: Split, is_private: bool) -> Scaling:
    kind, shape, parts = nodes.scaling_kind, nodes.example_shape, []
    if kind.inputs == NONE:
        return fit_scaling(kind, shape, [])
    if is_private:
        return public_scaling(kind, shape)
    shapes = [(math.prod(shape) + amounts(nodes.task, nodes.target_shape),)] * 4 + [(2,)]
    for reply in nodes.exchange(nodes.request("query.totals", training)):
        arrays = zip(Totals._fields, shapes, strict=True)
        parts.append(Totals._make(reply.array("totals", *array) for array in arrays))
        if not np.isfinite(np.concatenate(parts[-1])).all():
            raise reply.fault("has NaN or infinite totals")
    if not any(part.counts.any() for part in parts):
        raise FedrobustError("no node has enough training examples to disclose their mean")
    return fit_scaling(kind, shape, parts)
