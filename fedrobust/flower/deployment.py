"""Data that stays on its owners' machines."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from fedrobust.data.federation import Federation
from fedrobust.data.labels import MULTILABEL
from fedrobust.data.scaling import PIXELS
from fedrobust.errors import InputError
from fedrobust.flower.nodes import Nodes

STAND_IN_ROWS = 120


@dataclass(frozen=True)
class Deployment:
    """The SuperNodes that run `clients/app.py`. In a ServerApp, pass it in the place of the data.

    Attributes:
        grid: The ServerApp's.
        nodes: How many to wait for.
        classes: The model's outputs, since no node need have every class.
    """

    grid: Grid
    nodes: int
    classes: int

    @cached_property
    def connected(self) -> Nodes:
        """The nodes, once all have joined."""
        return Nodes(self.grid, expected=self.nodes)

    def stand_in(self) -> Federation:
        """Return noise in the form of the nodes' data, on which to build and check the model."""
        nodes, rows = self.connected, max(STAND_IN_ROWS, self.classes)
        if nodes.classes > self.classes:
            raise InputError(f"a node has label {nodes.classes - 1}, but classes is {self.classes}")
        random, shape = np.random.default_rng(0), (rows, *nodes.example_shape)
        features: Any = random.integers(256, size=shape, dtype=np.uint8)
        if nodes.vocabulary:
            features = np.resize(np.arange(nodes.vocabulary)[::-1], shape)
        elif nodes.scaling_kind.inputs != PIXELS:
            features = features / np.float32(255)
        classes = 2 if nodes.task == MULTILABEL else self.classes
        values = np.arange(classes) if nodes.classes else np.linspace(0, 1, rows)
        labels = np.resize(values, (rows, *nodes.target_shape))
        return Federation.from_arrays(
            features, labels, np.zeros(rows, int), nodes.dataset, task=nodes.task
        )
