"""The reference path: plain PyTorch, one user after another. It trains any model."""

import copy
import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrobust.models.state import ModelState, flatten, trainable, unflatten, write_state
from fedrobust.objectives.loss import with_batch_axis
from fedrobust.training.local_step import LocalStep, Tensors
from fedrobust.training.path import BatchNorm, CohortUpdate, TrainingPath, Workload, own_generator
from fedrobust.training.schedule import Schedule

NUMBERS_PER_FETCH = 1 << 17
_Losses = Iterator[torch.Tensor]


class LoopPath(TrainingPath):
    name = "per-user loop"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.objective = workload.objective
        for part in self.module.modules():
            if isinstance(part, BatchNorm):
                part.register_forward_pre_hook(_use_running_statistics_for_one_value)
        if self.device.type == "cpu" and any(
            isinstance(it, nn.Conv2d) for it in self.module.modules()
        ):
            self._try_channels_last()

    def _try_channels_last(self) -> None:
        """Convolutions and pooling are faster so, but a model that calls `view` may refuse it."""
        inputs = self.examples.inputs(self.examples.sample(2))
        with suppress(Exception), own_generator(self.device):
            module = copy.deepcopy(self.module).to(memory_format=torch.channels_last)
            module.train()(inputs).sum().backward()
            module.eval()(inputs)
            module.zero_grad()
            self.module = module

    def train(
        self, state: ModelState, schedule: Schedule, weights: NDArray[np.float64] | None
    ) -> CohortUpdate:
        write_state(self.module.train(), state)
        parameters: Tensors = list(trainable(self.module).values())
        values = [parameter.detach() for parameter in parameters]
        starts = [value.clone() for value in values]
        first_buffers = [buffer.clone() for buffer in self.module.buffers()]
        moved = flatten(values, torch.float32)
        moved_parts = unflatten(moved, values)

        users = len(schedule.steps)
        leading = (users,) if weights is None else ()
        total, drifts = (
            moved.new_zeros(*leading, len(moved)),
            np.zeros((*leading, len(state.buffers))),
        )
        failed = np.zeros(users, bool)
        with own_generator(self.device) as generator:
            for user, losses in enumerate(self._by_user(schedule, generator)):
                self._take_steps(parameters, starts, losses, schedule.step)
                for value, start, part in zip(values, starts, moved_parts, strict=True):
                    torch.sub(value, start, out=part)
                drift = self._drift(state.buffers, first_buffers)
                torch._foreach_copy_(values, starts)
                if not (math.isfinite(moved.sum()) and np.isfinite(drift).all()):
                    failed[user] = True
                    continue
                if weights is None:
                    total[user], drifts[user] = moved, drift
                else:
                    total.add_(moved, alpha=weights[user])
                    drifts += weights[user] * drift
        return CohortUpdate(ModelState(total.cpu().numpy(), drifts), failed)

    @torch.no_grad()
    def objective_values(self, state: ModelState, schedule: Schedule) -> NDArray[np.float64]:
        """Return each user's mean of the objective over their batches, with no step between."""
        write_state(self.module.eval(), state)
        with own_generator(self.device) as generator:
            values = [
                loss.item() for losses in self._by_user(schedule, generator) for loss in losses
            ]
        counts, starts = schedule.counts, schedule.first_batches
        return np.add.reduceat(np.array(values) * counts, starts) / np.add.reduceat(counts, starts)

    @np.errstate(invalid="ignore", over="ignore")
    def _drift(self, before: NDArray[np.float64], starts: Tensors) -> NDArray[np.float64]:
        """Return how the buffers have changed, and put them back."""
        if not starts:
            return before
        buffers = [buffer.detach() for buffer in self.module.buffers()]
        after = flatten(buffers, torch.float64).cpu().numpy()
        torch._foreach_copy_(buffers, starts)
        # A constant buffer may be infinite, as an attention mask is.
        return np.where(after == before, 0, after - before)

    def _by_user(self, schedule: Schedule, generator: torch.Generator) -> Iterator[_Losses]:
        rows = torch.from_numpy(schedule.rows).to(self.device).split(schedule.steps.tolist())
        counts = np.split(schedule.counts, schedule.first_batches[1:])
        shared = None if schedule.shared is None else torch.tensor(schedule.shared).to(self.device)
        for batches, sizes, key in zip(rows, counts, schedule.keys, strict=True):
            generator.manual_seed(int(key))
            if self.objective:
                self.objective.begin(shared)
            yield self._losses(batches[:, : sizes.max()], sizes.tolist())

    def _losses(self, rows: torch.Tensor, counts: list[int]) -> _Losses:
        """Yield each batch's loss, at the parameters as they are by then."""
        precision = self.autocast() if self.precision == "bf16" else nullcontext()
        training, sizes = self.module.training, iter(counts)
        # Fetching several batches costs little more than one.
        for part in rows.split(
            1 + NUMBERS_PER_FETCH // (rows.shape[1] * self.examples.factor.numel())
        ):
            fetched = part, self.examples.inputs(part), self.examples.targets(part)
            for batch, inputs, targets, count in zip(*fetched, sizes, strict=False):
                with precision:
                    if self.objective:
                        model = self.examples.exposed(self.module)
                        loss = self.objective(model, self.examples.batch(batch[:count], self.loss))
                    else:
                        # A copy, because a model may change its inputs in place.
                        outputs = with_batch_axis(self.module(inputs[:count].clone()), count)
                        loss = self.loss.of_batch(outputs.float(), targets[:count])
                yield loss
                if count == 1:
                    self.module.train(training)  # undoes the hook below

    def _take_steps(
        self, parameters: Tensors, starts: Tensors, losses: _Losses, step: LocalStep
    ) -> None:
        values = [parameter.detach() for parameter in parameters]
        if not step.is_plain:
            values = [value[None] for value in values]
            velocities = [torch.zeros_like(value) for value in values]
        for loss in losses:
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            if step.is_plain:
                torch._foreach_add_(values, gradients, alpha=-step.lr)
            else:
                descents = [part[None] for part in torch._foreach_mul(gradients, step.lr)]
                step.finish(values, descents, starts, velocities)


def _use_running_statistics_for_one_value(part: BatchNorm, inputs: tuple[torch.Tensor]) -> None:
    """A user's last batch may hold one example, which has no variance for BatchNorm to use."""
    if inputs[0].numel() == part.num_features:
        part.eval()
