"""Trains many users at once, each with a row of parameters of their own."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust._util.arrays import ModelState
from fedrobust._util.indices import Indices, concatenated_ranges
from fedrobust._util.randomness import fold_in
from fedrobust.training.local_step import LocalStep, Tensors
from fedrobust.training.paths.base import RESIDENT_DEVICES, TrainingPath
from fedrobust.training.paths.statistics import RunningStatistics
from fedrobust.training.paths.threads import map_in_order
from fedrobust.training.requests import CohortUpdate, Weights
from fedrobust.training.schedule import Personal, Schedule

# Takes rows and example rates, both (users, batch), and moves that many leading parameter rows.
Step = Callable[[torch.Tensor, torch.Tensor], None]
# What one step of a group takes: rows, example rates and perhaps more.
Moment = tuple[torch.Tensor, ...]

GPU_BYTES_PER_GROUP = 1 << 30
LARGEST_GROUP = 1024


def group_size(budget: int, bytes_per_user: int, largest_cohort: int) -> int:
    return max(1, min(budget // bytes_per_user, largest_cohort, LARGEST_GROUP))


class Workspace(NamedTuple):
    """A row of parameters for each user of a group, and the step that moves them.

    `keys` is where the step wants an int32 for each user's (seed, round, step), if it draws any.
    `statistics` has a row for each user too, if the model has BatchNorm.
    """

    parameters: torch.Tensor
    step: Step
    keys: torch.Tensor | None = None
    statistics: torch.Tensor | None = None


class Beginning(NamedTuple):
    """Where a group's users start, packed: the parameters, and any running statistics.

    Each start is one row for all, or a row for each. The proximal term pulls towards `model`.
    """

    starts: Tensors
    model: torch.Tensor
    corrections: torch.Tensor | None


class BatchedPath(TrainingPath):
    """Cuts a cohort into groups that fit the cache or the card, and steps each group together.

    Users are sorted by their number of steps, so those still training are always a prefix.
    Several workspaces mean as many threads, which do not change the result.
    """

    workspaces: list[Workspace]
    statistics: RunningStatistics | None = None
    # Whether a float32 twin has passed the check against the loop, which is then only rough.
    has_checked_its_logic = False

    @abstractmethod
    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        """Turn the model's flat parameters into a row of a workspace, along the last axis."""

    @abstractmethod
    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        """Undo `pack`."""

    def overwrite(self, parameters: torch.Tensor, values: torch.Tensor) -> None:
        """Set the leading rows of a workspace."""
        parameters[:] = values

    def train(self, state: ModelState, schedule: Schedule, weights: Weights) -> CohortUpdate:
        capacity = len(self.workspaces[0].parameters)
        order = np.argsort(-schedule.steps, kind="stable")
        members_by_group = [slice(it, it + capacity) for it in range(0, len(order), capacity)]
        groups = zip(members_by_group, self.timetables(schedule, order, capacity), strict=True)
        start, places = self.pack(self._on_device(state.parameters)), self._on_device(order)
        # The parameters, and the running statistics if there are any: as sent, and as trained from.
        sent, starts = [start], [start]
        if self.statistics:
            sent.append(self.statistics.among(self._on_device(state.buffers)))
            starts.append(self.statistics.as_held(sent[1]))
        failed = torch.zeros(len(order), dtype=torch.bool, device=self.device)
        lengths = len(state.parameters), len(state.buffers)
        each = [
            first.new_empty(len(order) if weights is None else 0, length)
            for first, length in zip(starts, lengths, strict=False)
        ]
        shares = [] if weights is None else [torch.from_numpy(weights[order]).to(it) for it in sent]

        def train_group(space: Workspace, group: tuple[slice, list[Moment]]) -> Tensors:
            members, moments = group
            users = order[members]
            own = schedule.personal.select(places[members])
            firsts = self._own_starts(own, sent) or starts
            corrections = None if own.corrections is None else self.pack(own.corrections)
            begun = Beginning(firsts, start, corrections)
            ends = self.train_users(space, len(users), moments, begun, schedule.step)
            changes = [end.sub_(first) for end, first in zip(ends, sent, strict=True)]
            broken = ~reduce(torch.add, (change.sum(dim=1) for change in changes)).isfinite()
            # On a GPU, asking whether there are any would mean waiting for it.
            if self.device.type in RESIDENT_DEVICES or broken.any():
                failed.index_copy_(0, places[members], broken)
                for change in changes:
                    change.masked_fill_(broken[:, None], 0)
            if shares:
                return [share[members] @ it for share, it in zip(shares, changes, strict=True)]
            for table, change in zip(each, self._unpacked(changes), strict=True):
                table.index_copy_(0, places[members], change)
            return []

        totals = [torch.zeros_like(first) for first in starts]
        for sums in map_in_order(train_group, self.workspaces, groups):
            for total, part in zip(totals, sums, strict=False):
                total += part
        moved = [self.handed_over(it) for it in (self._unpacked(totals) if shares else each)]
        if not self.statistics:
            moved.append(np.zeros((*moved[0].shape[:-1], len(state.buffers))))
        return CohortUpdate(ModelState(*moved), self.handed_over(failed))

    def timetables(
        self, schedule: Schedule, order: Indices, capacity: int
    ) -> Iterator[list[Moment]]:
        """Yield each group's steps, for users who are taken in this order."""
        steps = schedule.steps[order]
        step_of_batch = concatenated_ranges(np.zeros_like(steps), steps)
        group_of_batch = np.repeat(np.arange(len(order)) // capacity, steps)
        moment = group_of_batch * steps[0] + step_of_batch  # batches of one moment step together
        by_moment = np.argsort(moment, kind="stable")
        batches = concatenated_ranges(schedule.first_batches[order], steps)[by_moment]
        active = np.unique(moment, return_counts=True)[1].tolist()
        columns = [schedule.rows[batches], schedule.example_rates()[batches]]
        if self.workspaces[0].keys is not None:
            columns.append(batch_keys(schedule)[batches])
        moments = zip(*(self._on_device(it).split(active) for it in columns), strict=True)
        return (list(islice(moments, longest)) for longest in steps[::capacity])

    def train_users(
        self, space: Workspace, users: int, moments: list[Moment], begun: Beginning, step: LocalStep
    ) -> Tensors:
        """Return the rows in which a group's users have ended, one table for each start."""
        starts, tables = begun.starts, [space.parameters[:users]]
        self.overwrite(tables[0], starts[0])
        if space.statistics is not None:
            tables.append(space.statistics[:users].copy_(starts[1]))
        memory = [] if step.is_plain else step.init(tables[:1])[0]
        if begun.corrections is not None:
            memory[-1] = begun.corrections
        for rows, rates, *keys in moments:
            if space.keys is not None:
                space.keys[: len(rows)] = keys[0]
            theirs = [part[: len(rows)] for part in memory]
            if step.is_plain:
                space.step(rows, rates)
            elif step.is_additive and (step.is_corrected or step.proximal_mu):
                # Fewer passes over the parameters than it takes to read their gradient off a step.
                # Decay alone goes the other way, whose rounding runs of format 1 resume with.
                moved = space.parameters[: len(rows)]
                before = moved.clone() if step.proximal_mu or step.weight_decay else moved
                space.step(rows, rates)
                step.add_penalties([moved], -step.lr, [before], [begun.model], [theirs])
                self.overwrite(moved, moved)
            else:
                with self.descents(space, rows, rates) as (parameters, descents):
                    step.finish([parameters], [descents], [begun.model], [theirs])
        return tables

    @contextmanager
    def descents(
        self, space: Workspace, rows: torch.Tensor, rates: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Lend these users' parameters, to be moved, with the rate times their gradient.

        Kernels take plain steps in place, so this reads the gradient off the move. That loses its
        smallest entries, which SGD can bear and Adam cannot.
        """
        parameters = space.parameters[: len(rows)]
        before = parameters.clone()
        space.step(rows, rates)
        yield before, torch.sub(before, parameters, out=parameters)
        self.overwrite(parameters, before)

    def _own_starts(self, own: Personal, sent: Tensors) -> Tensors:
        if own.parameters is None or own.buffers is None:
            return []
        starts = [self.pack(own.parameters).add_(sent[0])]
        if self.statistics:
            starts.append(self.statistics.as_held(sent[1] + self.statistics.among(own.buffers)))
        return starts

    def _unpacked(self, changes: Tensors) -> Tensors:
        buffers = [self.statistics.as_all_buffers(changes[1])] if self.statistics else []
        return [self.unpack(changes[0]), *buffers]

    def _on_device(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)


def batch_keys(schedule: Schedule) -> NDArray[np.int32]:
    """Return a key for each batch's (seed, round, user, step)."""
    step_of_batch = concatenated_ranges(np.zeros_like(schedule.steps), schedule.steps)
    return fold_in(np.repeat(schedule.keys, schedule.steps), step_of_batch).astype(np.int32)
