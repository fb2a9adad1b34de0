"""What every training path is given, and what it must provide."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrobust.models.state import ModelState, write_state
from fedrobust.training.examples import Examples
from fedrobust.training.schedule import Schedule

BatchNorm = nn.modules.batchnorm._BatchNorm


class UnsupportedError(Exception):
    """This path cannot train this model here. The message says why."""


@dataclass(frozen=True)
class Workload:
    """What stays fixed while a path lives, so that it can allocate and compile once."""

    module: nn.Module
    examples: Examples
    batch_size: int
    largest_cohort: int
    precision: str


class CohortUpdate(NamedTuple):
    """The weighted sum of users' changes to the model, without those that are not finite."""

    change: ModelState
    failed: NDArray[np.bool_]


class TrainingPath(ABC):
    name: str

    def __init__(self, workload: Workload) -> None:
        self.examples, self.device = workload.examples, workload.examples.device
        # A copy, so that a path that fails halfway leaves the model whole for the next.
        self.module = copy.deepcopy(workload.module).to(self.device)
        self.precision = "bf16" if workload.precision == "bf16" else "float32"

    @abstractmethod
    def train(
        self, state: ModelState, schedule: Schedule, weights: NDArray[np.float64]
    ) -> CohortUpdate:
        """Run each user's steps from `state`, and add up the weighted changes."""

    def logits(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the model's outputs for consecutive runs of rows, each valid until the next."""
        write_state(self.module, state)
        self.module.eval()
        for chunk in rows.split(128 if self.device.type == "cpu" else 4096):
            with torch.no_grad(), self.autocast():
                logits = self.module(self.examples.inputs(chunk))
            yield logits.float()

    def autocast(self) -> AbstractContextManager[object]:
        enabled = self.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)
