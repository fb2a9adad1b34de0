"""The per-user loop on a GPU: many copies of it at once, each replaying its steps as CUDA graphs.

A lane trains its users one after another, so BatchNorm, dropout, short batches and any loss need no
special care. Each user's change gets a row of its own, so the number of lanes changes no sum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from fedrobust._util.arrays import ModelState
from fedrobust._util.errors import first_line
from fedrobust._util.indices import Indices, deal_by_size
from fedrobust._util.terminal import notices
from fedrobust.models.constants import Constant
from fedrobust.models.state import buffers, flatten, trainable, unflatten, write_state
from fedrobust.training.local_step import LocalStep, Memory, Tensors, forget, set_correction
from fedrobust.training.paths.base import TrainingPath, UnsupportedError, Workload
from fedrobust.training.paths.cuda_graphs import GraphStream, require_bf16_tensor_cores
from fedrobust.training.paths.loop import LoopPath, buffer_changes, shift
from fedrobust.training.requests import CohortUpdate, Weights
from fedrobust.training.schedule import Personal, Schedule

# A card runs no more streams than this side by side.
MAX_LANES = 32
# What cuBLAS and cuDNN set aside for a stream, roughly.
WORKSPACE_BYTES = 64 << 20
# Of the card's memory: the lanes may take this share, and so may the users' changes.
MEMORY_SHARE = 0.25
STEPS_PER_LOAD = 64

Work = Callable[[], None]
Name = tuple[object, ...]


class Lane(LoopPath):
    """A copy of the model with a stream. All that its graphs read or write has a fixed address."""

    def __init__(
        self, workload: Workload, start: nn.Module, sent_buffers: torch.Tensor, stream: GraphStream
    ) -> None:
        super().__init__(workload)
        self.stream = stream
        self.module.train()
        self._parameters: Tensors = list(trainable(self.module).values())
        self._buffers = list(buffers(self.module).values())
        self._starts = [it.detach() for it in trainable(start).values()]
        self._first_buffers = list(buffers(start).values())
        self._sent_buffers = sent_buffers
        self._memories: dict[LocalStep, Memory] = {}
        self._rows = torch.zeros(
            STEPS_PER_LOAD, self.batch_size, dtype=torch.int64, device=self.device
        )
        self._cursor = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.lr = torch.zeros((), device=self.device)
        self.change = ModelState(
            flatten(self._starts, torch.float32),
            sent_buffers.clone(),
        )
        self.graphs: dict[Name, Work] = {}

    def pieces(self, counts: Indices, step: LocalStep, personal: Personal) -> dict[Name, Work]:
        """Return by name the work that batches of these sizes take. The rate is no part of it."""
        step = step._replace(lr=1.0)
        if step not in self._memories:
            self._memories[step] = step.init([it.detach()[None] for it in self._parameters])
        pieces: dict[Name, Work] = {
            (count, step): partial(self._step, count, step)
            for count in np.unique(counts)[::-1].tolist()  # so that the rest fit into its memory
        }
        # Until a user has ended, `change` is free to hold what they begin with.
        if personal.parameters is not None:
            pieces["shift",] = self._shift
        if personal.corrections is not None:
            memory = self._memories[step]
            pieces["correct", step] = partial(set_correction, memory, self.change.parameters)
        return pieces | {("begin", step): partial(self._begin, step), ("end",): self._end}

    def capture(self, work: Work, warm_up: bool) -> Work:
        self._cursor.zero_()
        replay = self.stream.capture(work, warm_up)
        addresses = [buffer.data_ptr() for buffer in buffers(self.module).values()]
        if addresses != [buffer.data_ptr() for buffer in self._buffers]:
            raise UnsupportedError("the model replaces a buffer, where a graph needs it in place")
        return replay

    def queue_user(
        self, rows: torch.Tensor, counts: Indices, key: int, step: LocalStep, own: Personal
    ) -> Iterator[None]:
        """Give the stream one graph at a time, so that the caller can feed all lanes in turn."""
        step = step._replace(lr=1.0)
        self.stream.seed(key)
        self.graphs["begin", step]()
        if own.parameters is not None and own.buffers is not None:
            self.change.parameters.copy_(own.parameters)
            self.change.buffers.copy_(own.buffers)
            self.graphs["shift",]()
        if own.corrections is not None:
            self.change.parameters.copy_(own.corrections)
            self.graphs["correct", step]()
        for index, count in enumerate(counts.tolist()):
            if index % STEPS_PER_LOAD == 0:
                loaded = rows[index : index + STEPS_PER_LOAD]
                self._rows[: len(loaded)] = loaded
                self._cursor.zero_()
            self.graphs[count, step]()
            yield
        self.graphs["end",]()

    @torch.no_grad()
    def _begin(self, step: LocalStep) -> None:
        torch._foreach_copy_(self._parameters, self._starts)
        forget(self._memories[step])
        _copy_by_type(self._buffers, self._first_buffers)

    def _shift(self) -> None:
        shift(self.module, self.change.parameters, self._sent_buffers + self.change.buffers)

    def _step(self, count: int, step: LocalStep) -> None:
        losses = self._losses(self._rows.index_select(0, self._cursor)[:, :count], [count])
        self._take_steps(self._parameters, self._starts, self._memories[step], losses, step)
        self._cursor += 1

    def _descend(
        self,
        values: Tensors,
        gradients: Tensors,
        starts: Tensors,
        memory: Memory,
        step: LocalStep,
    ) -> None:
        """The rate is read from the card, since a graph would keep a number for ever."""
        if not step.is_plain:
            # A list takes one kernel only if the shapes match, and `clone` would take one each.
            lists = values, torch._foreach_mul(gradients, 1.0), starts
            values, copies, starts = ([tensor[None] for tensor in it] for it in lists)
            gradients = step.direction(values, copies, starts, memory)
        torch._foreach_sub_(values, torch._foreach_mul(gradients, self.lr))

    @torch.no_grad()
    def _end(self) -> None:
        moves = torch._foreach_sub(self._parameters, self._starts)
        self.change.parameters.copy_(flatten(moves, torch.float32))
        if self._buffers:
            drift = self.change.buffers
            _copy_by_type(unflatten(drift, self._buffers), self._buffers)
            drift.copy_(buffer_changes([drift], self._sent_buffers))


class LanesPath(TrainingPath):
    """`self.module` holds the round's model, from which every user starts."""

    name = "parallel CUDA graphs"
    stream_type = GraphStream

    def __init__(self, workload: Workload) -> None:
        # A step that can be replayed needs no fresh copy of the model for each user.
        workload = replace(workload, behaviour=None)
        super().__init__(workload)
        if any(isinstance(it, nn.RNNBase) and it.dropout for it in self.module.modules()):
            raise UnsupportedError("cuDNN keeps one state for the dropout of all recurrent layers")
        if workload.precision == "auto":
            self.precision = "tf32"
        tensors = *self.module.parameters(), *self.module.buffers()
        model_bytes = sum(it.nbytes for it in tensors if not isinstance(it, Constant))
        # The weights, their memory, gradients and change, and the activations with theirs.
        copies = 5 if workload.optimizer == "sgd" else 8
        lane_bytes = copies * model_bytes + 2 * self.activation_bytes() + WORKSPACE_BYTES
        budget = int(MEMORY_SHARE * self.stream_type.memory(self.device))
        count = min(MAX_LANES, workload.largest_cohort, budget // lane_bytes)
        if not count:
            raise UnsupportedError("a copy of the model's step does not fit a quarter of the card")
        # In the lanes' layout, or each user would copy and subtract the weights tensor by tensor.
        self.module = LoopPath(workload).module
        self._sent_buffers = flatten(buffers(self.module).values(), torch.float64).to(self.device)
        self._lanes = [
            Lane(workload, self.module, self._sent_buffers, self.stream_type(self.device))
            for _ in range(count)
        ]
        self._group_size = budget // model_bytes
        self._shared: torch.Tensor | None = None
        self._warmed: set[Name] = set()
        self._is_checked = self._runs_eagerly = False

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """For the check against the loop. Graphs that are captured meanwhile are not kept."""
        with super().without_dropout():
            yield
        for lane in self._lanes:
            lane.graphs.clear()
            lane.stream.renew()
        torch.cuda.empty_cache()  # a capture that runs short of memory cannot reclaim theirs
        self._warmed.clear()
        self._shared, self._is_checked = None, True

    def reference(self) -> Workload:
        """These are the loop's own steps, so they must agree with it in any precision."""
        return self._workload

    def train(self, state: ModelState, schedule: Schedule, weights: Weights) -> CohortUpdate:
        write_state(self.module, state)
        self._sent_buffers.copy_(torch.as_tensor(state.buffers))
        self._share(schedule.shared)
        users = np.arange(len(schedule.steps))
        # An upload waits for the card, so it comes before the card has work.
        shares = None if weights is None else torch.from_numpy(weights).to(self.device)
        updates = []
        for first in range(0, len(users), self._group_size):
            group = slice(first, first + self._group_size)
            parameters, drifts = self._train_group(schedule, users[group])
            failed = ~(parameters.sum(dim=1) + drifts.sum(dim=1)).isfinite()
            change = [part.masked_fill_(failed[:, None], 0) for part in (parameters, drifts)]
            if shares is not None:
                change = [shares[group].to(part.dtype) @ part for part in change]
            updates.append(
                CohortUpdate(
                    ModelState._make(map(self.handed_over, change)), self.handed_over(failed)
                )
            )
        return CohortUpdate.joined(updates, summed=weights is not None)

    def _train_group(self, schedule: Schedule, users: Indices) -> ModelState:
        """Return each user's change, as a row."""
        rows = torch.from_numpy(schedule.rows).to(self.device).split(schedule.steps.tolist())
        counts = np.split(schedule.counts, schedule.first_batches[1:])
        changes = ModelState._make(
            part.new_empty(len(users), len(part)) for part in self._lanes[0].change
        )
        numbers = deal_by_size(schedule.steps[users], len(self._lanes))
        dealt = {
            self._lanes[number]: np.flatnonzero(numbers == number) for number in np.unique(numbers)
        }
        for lane, members in dealt.items():
            theirs = np.concatenate([counts[user] for user in users[members]])
            self._capture_missing(lane, lane.pieces(theirs, schedule.step, schedule.personal))
            lane.lr.fill_(schedule.step.lr)

        def queue(lane: Lane, members: Indices) -> Iterator[None]:
            for member, user in zip(members, users[members], strict=True):
                key, own = int(schedule.keys[user]), schedule.personal.select(user)
                yield from lane.queue_user(rows[user], counts[user], key, schedule.step, own)
                for table, part in zip(changes, lane.change, strict=True):
                    table[member] = part

        self.stream_type.take_turns(
            {lane.stream: queue(lane, members) for lane, members in dealt.items()}
        )
        return changes

    def _capture_missing(self, lane: Lane, pieces: dict[Name, Work]) -> None:
        for name in (name for name in pieces if name not in lane.graphs):
            # cuDNN sets itself up once a shape, for all lanes, and a module may do so once a copy.
            warm_up = name not in self._warmed or not lane.graphs
            self._warmed.add(name)
            try:
                lane.graphs[name] = lane.capture(pieces[name], warm_up)
            except RuntimeError as error:
                if not self._is_checked:
                    raise UnsupportedError(
                        f"its step cannot be captured: {first_line(error)}"
                    ) from error
                if not self._runs_eagerly:
                    notices.print(f"A step has no graph, and runs eagerly: {first_line(error)}")
                self._runs_eagerly = True
                lane.graphs[name] = lane.stream.eager(pieces[name])

    def _share(self, values: np.ndarray | None) -> None:
        """Put what the server has worked out for the objective where the graphs will look."""
        if values is None:
            return
        if self._shared is None:
            self._shared = torch.empty(values.shape, device=self.device)
            assert self._workload.objective
            self._workload.objective.begin(self._shared)
        self._shared.copy_(torch.from_numpy(values))


class Bf16LanesPath(LanesPath):
    def __init__(self, workload: Workload) -> None:
        require_bf16_tensor_cores(workload.examples.device)
        super().__init__(replace(workload, precision="bf16"))


def _copy_by_type(targets: Tensors, sources: Tensors) -> None:
    """Take a kernel for each type. One call with all would take a kernel for each tensor."""
    for dtype in dict.fromkeys(source.dtype for source in sources):
        chosen = [index for index, source in enumerate(sources) if source.dtype == dtype]
        torch._foreach_copy_([targets[it] for it in chosen], [sources[it] for it in chosen])
