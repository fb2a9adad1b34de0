"""The reference path: plain PyTorch, one user after another. It trains any model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrobust._util.arrays import ModelState
from fedrobust._util.devices import to_host
from fedrobust._util.seeding import seeded_globals
from fedrobust.errors import InputError
from fedrobust.models.behaviour import attributes, same
from fedrobust.models.constants import checksums
from fedrobust.models.copying import copied
from fedrobust.models.loss import with_batch_axis
from fedrobust.models.state import buffers, flatten, trainable, unflatten, write_state, write_vector
from fedrobust.training.local_step import LocalStep, Memory, Tensors, forget, set_correction
from fedrobust.training.paths.base import BatchNorm, TrainingPath, Workload, own_generator
from fedrobust.training.requests import CohortUpdate, Weights
from fedrobust.training.schedule import Schedule

NUMBERS_PER_FETCH = 1 << 17
_Losses = Iterator[torch.Tensor]


class LoopPath(TrainingPath):
    """Users take turns on one module. If it is irregular, each gets a new copy of it."""

    name = "per-user loop"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.objective = workload.objective
        self.is_irregular = bool(workload.behaviour and workload.behaviour.irregular)
        self._checksums = checksums(self.module)
        convolutions = [part for part in self.module.modules() if isinstance(part, nn.Conv2d)]
        is_unsafe = self.device.type == "cpu" and any(map(_breaks_channels_last, convolutions))
        # Another layout would be another copy of the constants.
        if convolutions and not (self.is_irregular or self._checksums or is_unsafe):
            self._try_channels_last()

    def _copy_model(self) -> None:
        super()._copy_model()
        for part in self.module.modules():
            if isinstance(part, BatchNorm):
                part.register_forward_pre_hook(_use_running_statistics_for_one_value)

    def _try_channels_last(self) -> None:
        """Convolutions and pooling are faster so, but a model that calls `view` may refuse it."""
        inputs = self.examples.inputs(self.examples.sample(2))
        with suppress(Exception), own_generator(self.device):
            module = copied(self.module).to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
            module.train()(inputs).sum().backward()
            module.eval()(inputs)
            module.zero_grad()
            self.module = module

    def _start_from(self, state: ModelState) -> None:
        if self.is_irregular:
            self._copy_model()
        self.module.train()
        write_state(self.module, state)

    def train(self, state: ModelState, schedule: Schedule, weights: Weights) -> CohortUpdate:
        self._start_from(state)
        if self.is_irregular or not self._workload.behaviour:
            return self._train(state, schedule, weights)
        # The examination sees only a few batches, so what it found is checked in every round.
        before = attributes(self.module)
        update = self._train(state, schedule, weights)
        self._require_frozen_parameters()
        if attributes(self.module) == before:
            return update
        self.is_irregular = True
        return self.train(state, schedule, weights)

    def _train(self, state: ModelState, schedule: Schedule, weights: Weights) -> CohortUpdate:
        parameters: Tensors = list(trainable(self.module).values())
        starts = [parameter.detach().clone() for parameter in parameters]
        first_buffers = [buffer.detach().clone() for buffer in buffers(self.module).values()]
        sent_buffers = torch.as_tensor(state.buffers, device=self.device)
        moved = flatten(starts, torch.float32)
        moved_parts = unflatten(moved, starts)
        memory = schedule.step.init([start[None] for start in starts])

        users = len(schedule.steps)
        leading = (users,) if weights is None else ()
        total = moved.new_zeros(*leading, len(moved))
        drifts = np.zeros((*leading, len(state.buffers)))
        failed = np.zeros(users, bool)
        for user, losses in enumerate(self._by_user(schedule)):
            forget(memory)
            own = schedule.personal.select(user)
            if own.parameters is not None and own.buffers is not None:
                shift(self.module, own.parameters, sent_buffers + own.buffers)
            if own.corrections is not None:
                set_correction(memory, own.corrections)
            self._take_steps(parameters, starts, memory, losses, schedule.step)
            with torch.no_grad():
                for parameter, start, part in zip(parameters, starts, moved_parts, strict=True):
                    torch.sub(parameter, start, out=part)
                torch._foreach_copy_(parameters, starts)
            drift = self._drift(sent_buffers, first_buffers)
            if self.is_irregular:
                self._require_frozen_parameters()
                self._start_from(state)
                parameters = list(trainable(self.module).values())
            if not (math.isfinite(moved.sum()) and np.isfinite(drift).all()):
                failed[user] = True
            elif weights is None:
                total[user], drifts[user] = moved, drift
            else:
                total.add_(moved, alpha=weights[user])
                drifts += weights[user] * drift
        return CohortUpdate(ModelState(self.handed_over(total), drifts), failed)

    def logits(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        if self.is_irregular:
            self._copy_model()
        return super().logits(state, rows)

    @torch.no_grad()
    def user_losses(self, state: ModelState, users: Iterable[torch.Tensor]) -> torch.Tensor:
        """Take each user's loss right after their pass, for a loss that reads what that leaves."""
        self._start_from(state)
        self.module.eval()
        return torch.stack([self._loss(rows) for rows in users])

    def _loss(self, rows: torch.Tensor) -> torch.Tensor:
        outputs = with_batch_axis(self.module(self.examples.inputs(rows)), len(rows))
        return self.loss.of_batch(outputs, self.examples.targets(rows))

    def _require_frozen_parameters(self) -> None:
        sums, parameters = checksums(self.module), dict(self.module.named_parameters())
        changed = [name for name, value in sums.items() if value != self._checksums[name]]
        checked_elsewhere = {*trainable(self.module), *buffers(self.module), *sums}
        changed += [
            name
            for name, original in self._workload.module.named_parameters()
            if name not in checked_elsewhere and not same(parameters[name].cpu(), original)
        ]
        if changed:
            raise InputError(
                f"the model has begun to change its frozen parameter {changed[0]}; make it a buffer"
            )

    @torch.no_grad()
    def objective_values(self, state: ModelState, schedule: Schedule) -> NDArray[np.float64]:
        """Return each user's mean of the objective over their batches, with no step between."""
        self._start_from(state)
        self.module.eval()
        values = [loss.item() for losses in self._by_user(schedule) for loss in losses]
        counts, starts = schedule.counts, schedule.first_batches
        return np.add.reduceat(np.array(values) * counts, starts) / np.add.reduceat(counts, starts)

    def _drift(self, sent: torch.Tensor, starts: Tensors) -> NDArray[np.float64]:
        """Return how the buffers have changed, and put them back."""
        if not starts:
            return np.zeros(0)
        tensors = [buffer.detach() for buffer in buffers(self.module).values()]
        drift = to_host(buffer_changes(tensors, sent))
        if not self.is_irregular:
            torch._foreach_copy_(tensors, starts)
        return drift

    def _by_user(self, schedule: Schedule) -> Iterator[_Losses]:
        rows = torch.from_numpy(schedule.rows).to(self.device).split(schedule.steps.tolist())
        counts = np.split(schedule.counts, schedule.first_batches[1:])
        shared = None if schedule.shared is None else torch.tensor(schedule.shared).to(self.device)
        with own_generator(self.device) as generator:
            for batches, sizes, key in zip(rows, counts, schedule.keys, strict=True):
                with seeded_globals(int(key)) if self.is_irregular else nullcontext():
                    generator.manual_seed(int(key))
                    torch.default_generator.manual_seed(int(key))  # a model on a GPU may use it too
                    if self.objective:
                        self.objective.begin(shared)
                    yield self._losses(batches[:, : sizes.max()], sizes.tolist())

    def _losses(self, rows: torch.Tensor, counts: list[int]) -> _Losses:
        """Yield each batch's loss, at the parameters as they are by then."""
        training, sizes = self.module.training, iter(counts)
        # Fetching several batches costs little more than one.
        per_fetch = 1 + NUMBERS_PER_FETCH // (rows.shape[1] * self.examples.factor.numel())
        for part in rows.split(per_fetch):
            fetched = part, self.examples.inputs(part), self.examples.targets(part)
            for batch, inputs, targets, count in zip(*fetched, sizes, strict=False):
                with self.arithmetic():
                    if self.objective:
                        model = self.examples.exposed(self.module)
                        loss = self.objective(model, self.examples.batch(batch[:count], self.loss))
                    else:
                        # A copy, because a model may change its inputs in place.
                        outputs = self.module(inputs[:count].clone())
                        if torch.is_tensor(outputs):
                            outputs = with_batch_axis(outputs, count).float()
                        loss = self.loss.of_batch(outputs, targets[:count], inputs[:count])
                yield loss
                if count == 1:
                    self.module.train(training)  # undoes the hook below

    def _take_steps(
        self,
        parameters: Tensors,
        starts: Tensors,
        memory: Memory,
        losses: _Losses,
        step: LocalStep,
    ) -> None:
        for loss in losses:
            found = self._gradients(loss, parameters)
            if step.proximal_mu or step.is_corrected:  # which move every parameter
                found = [
                    torch.zeros_like(p) if g is None else g
                    for p, g in zip(starts, found, strict=True)
                ]
            lists: list[Any] = [parameters, found, starts, memory]
            used = [index for index, gradient in enumerate(found) if gradient is not None]
            if len(used) < len(found):  # as in torch.optim, the others sit the step out
                lists = [[it[index] for index in used] for it in lists]
            values, gradients, firsts, theirs = lists
            with torch.no_grad():
                self._descend(values, gradients, firsts, theirs, step)

    def _descend(
        self,
        values: Tensors,
        gradients: Tensors,
        starts: Tensors,
        memory: Memory,
        step: LocalStep,
    ) -> None:
        if step.is_plain:
            torch._foreach_add_(values, gradients, alpha=-step.lr)
        else:
            descents = [descent[None] for descent in torch._foreach_mul(gradients, step.lr)]
            step.finish([value[None] for value in values], descents, starts, memory)

    def _gradients(self, loss: torch.Tensor, parameters: Tensors) -> Sequence[Any]:
        if not self.is_irregular:
            return torch.autograd.grad(loss, parameters, allow_unused=True)
        # A little slower, but some hooks and reentrant checkpoints work only this way.
        self.module.zero_grad()
        loss.backward()
        return [parameter.grad for parameter in parameters]


@torch.no_grad()
def shift(module: nn.Module, offset: torch.Tensor, its_buffers: torch.Tensor) -> None:
    """Take a module from the round's model to a user's own start."""
    parameters: Tensors = list(trainable(module).values())
    torch._foreach_add_(parameters, unflatten(offset, parameters))
    write_vector(buffers(module).values(), its_buffers)


def buffer_changes(now: Tensors, before: torch.Tensor) -> torch.Tensor:
    """`before` is the server's vector, in which a counter may be fractional."""
    after = flatten(now, torch.float64)
    # A constant buffer may be infinite, as an attention mask is.
    return torch.where(after == before, 0, after - before)


def _breaks_channels_last(part: nn.Conv2d) -> bool:
    """With AVX2, PyTorch's backward pass of such a shortcut writes outside its memory."""
    return part.kernel_size == (1, 1) and max(part.stride) > 1 and 1 < part.in_channels < 8


def _use_running_statistics_for_one_value(part: BatchNorm, inputs: tuple[torch.Tensor]) -> None:
    """A user's last batch may hold one example, which has no variance for BatchNorm to use."""
    if inputs[0].numel() == part.num_features:
        part.eval()
