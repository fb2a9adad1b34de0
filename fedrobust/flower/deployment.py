"""Data that stays on its owners' machines."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from flwr.serverapp import Grid

from fedrobust.data.federation import Federation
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
        noise = np.random.default_rng(0).integers(
            256, size=(rows, *nodes.example_shape), dtype=np.uint8
        )
        features = noise if nodes.scaling_kind.inputs == PIXELS else noise / np.float32(255)
        labels = np.arange(rows) % self.classes if nodes.classes else np.linspace(0, 1, rows)
        return Federation.from_arrays(
            features,
            labels,
            np.zeros(rows, int),
            nodes.dataset,
            task="classification" if nodes.classes else "regression",
        )
