"""Users as a local algorithm sees them: flat models with a row each, trained on the node's path."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust._util.indices import Indices
from fedrobust.algorithms.base import LocalAlgorithm, State, Users
from fedrobust.data.split import ExampleRange
from fedrobust.errors import InputError
from fedrobust.training.local_step import LocalStep
from fedrobust.training.requests import LocalWork
from fedrobust.training.schedule import Personal
from fedrobust.training.trainer import Trainer

BYTES_PER_TABLE = {"cpu": 32 << 20, "cuda": 1 << 30}

# What each user has kept, which is empty until they have been drawn.
KeptStates = list[Arrays]


class Assignment(NamedTuple):
    """What a message asks these users to train, and how."""

    model: ModelState
    users: Indices
    example_range: ExampleRange
    work: LocalWork
    step: LocalStep
    shared: NDArray[Any] | None = None

    def parts(self, device: torch.device) -> Iterator[tuple[slice, "Assignment"]]:
        """Yield so few users at a time that a row of numbers for each takes little memory."""
        row_bytes = 4 * sum(map(len, self.model))
        count = max(1, BYTES_PER_TABLE[device.type] // row_bytes)
        for first in range(0, len(self.users), count):
            members = slice(first, first + count)
            yield members, self._replace(users=self.users[members])


class LocalUsers(Users):
    """`failed` marks those for whom any call of `train` has gone wrong."""

    def __init__(
        self, trainer: Trainer, assignment: Assignment, algorithm: LocalAlgorithm, kept: KeptStates
    ) -> None:
        self._trainer, self.assignment, device = trainer, assignment, trainer.device
        self._sent = ModelState._make(torch.as_tensor(it, device=device) for it in assignment.model)
        self.model = torch.cat([self._sent.parameters, self._sent.buffers.float()])
        self.lr, self.mean = assignment.step.lr, {}
        self.failed = torch.zeros(len(assignment.users), dtype=torch.bool, device=device)
        fresh = algorithm.init(self.model)
        self.state = {
            name: torch.stack([_on(device, it[name]) if it else first for it in kept])
            for name, first in fresh.items()
        }
        self._shapes = {name: rows.shape for name, rows in self.state.items()}

    @cached_property
    def steps(self) -> Tensor:
        _, users, example_range, work, *_ = self.assignment
        return _on(
            self.model.device, self._trainer.schedule(users, example_range, work).steps[:, None]
        )

    def train(
        self, start: Tensor | None = None, *, pull: float = 0.0, correction: Tensor | None = None
    ) -> Tensor:
        model, users, example_range, work, step, shared = self.assignment
        count = len(self._sent.parameters)
        personal = (
            Personal() if start is None or start is self.model else Personal(*self.offsets(start))
        )
        if correction is not None:
            personal = personal._replace(corrections=self.rows(correction)[:, :count])
        step = step._replace(
            proximal_mu=step.proximal_mu + pull, is_corrected=correction is not None
        )
        update = self._trainer.train(
            model, users, example_range, None, work, step, shared, personal
        )
        self.failed |= _on(self.model.device, update.failed)
        parameters, drifts = (_on(self.model.device, it) for it in update.change)
        changes = torch.cat([parameters, drifts.float()], dim=1) if drifts.shape[1] else parameters
        return changes.add_(self.model)

    def rows(self, models: Tensor) -> Tensor:
        """Give every user a row, where one vector stands for all."""
        shape = len(self.failed), len(self.model)
        if not (torch.is_tensor(models) and models.shape in (shape, shape[1:])):
            found = tuple(models.shape) if torch.is_tensor(models) else type(models).__name__
            raise InputError(f"a local algorithm's models must have shape {shape}; got {found}")
        return models.expand(shape)

    def offsets(self, models: Tensor) -> ModelState:
        """Return how far these are from the round's model."""
        count, rows = len(self._sent.parameters), self.rows(models)
        buffers, sent = rows[:, count:], self.model[count:]
        # A constant buffer may be infinite, as an attention mask is.
        drifts = torch.where(buffers == sent, 0, buffers - sent).double()
        return ModelState(rows[:, :count] - self.model[:count], drifts)

    def states_of(self, models: Tensor) -> Iterator[ModelState]:
        """Yield each user's model, as a path takes it."""
        for row, drift in zip(self.rows(models), self.offsets(models).buffers, strict=True):
            yield ModelState(row[: len(self._sent.parameters)], self._sent.buffers + drift)

    def kept(self) -> KeptStates:
        """Return copies, so that no user's state holds on to the others' memory."""
        if {
            name: getattr(rows, "shape", None) for name, rows in self.state.items()
        } != self._shapes:
            raise InputError("a local algorithm's state must keep the names and shapes of its init")
        on_host = {name: rows.detach().cpu().numpy() for name, rows in self.state.items()}
        users = range(len(self.failed))
        return [{name: np.array(rows[user]) for name, rows in on_host.items()} for user in users]


def weighted_sums(kept: KeptStates, weights: NDArray[np.float64], names: Sequence[str]) -> Arrays:
    """An entry is 0 if none of these users has been drawn yet."""
    pairs = [(it, np.float32(weight)) for it, weight in zip(kept, weights, strict=True) if it]
    return {
        name: np.asarray(sum(weight * it[name] for it, weight in pairs), np.float32)
        for name in names
    }


def on_device(device: torch.device, arrays: Arrays) -> State:
    return {name: _on(device, values) for name, values in arrays.items()}


def _on(device: torch.device, values: Any) -> Tensor:
    return torch.as_tensor(values, device=device)
