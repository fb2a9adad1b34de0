"""The reference path: plain PyTorch, one user after another. It trains any model."""

import copy
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrobust.models.state import ModelState, read_state, trainable, write_state
from fedrobust.training.local_step import LocalStep
from fedrobust.training.path import BatchNorm, CohortUpdate, TrainingPath, Workload, own_generator
from fedrobust.training.schedule import Schedule


class LoopPath(TrainingPath):
    name = "per-user loop"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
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
        users = len(schedule.steps)
        leading = (users,) if weights is None else ()
        total = ModelState._make(np.zeros((*leading, len(part)), part.dtype) for part in state)
        failed = np.zeros(users, bool)
        rows = torch.from_numpy(schedule.rows).to(self.device).split(schedule.steps.tolist())
        counts = np.split(schedule.counts, schedule.first_batches[1:])
        self.module.train()
        with own_generator(self.device) as generator:
            for user in range(users):
                write_state(self.module, state)
                generator.manual_seed(int(schedule.keys[user]))
                self._take_steps(rows[user], counts[user].tolist(), schedule.step)
                change = _change(state, read_state(self.module))
                failed[user] = not all(np.isfinite(part).all() for part in change)
                if failed[user]:
                    continue
                for into, part in zip(total, change, strict=True):
                    if weights is None:
                        into[user] = part
                    else:
                        into += float(weights[user]) * part
        return CohortUpdate(total, failed)

    def _take_steps(self, batches: torch.Tensor, counts: list[int], step: LocalStep) -> None:
        parameters: list[torch.Tensor] = list(trainable(self.module).values())
        if not step.is_plain:
            as_rows = [parameter.detach()[None] for parameter in parameters]
            starts, velocities = [row.clone() for row in as_rows], [0 * row for row in as_rows]
        for batch, count in zip(batches, counts, strict=True):
            with self.autocast():
                outputs = self.module(self.examples.inputs(batch[:count]))
            loss = self.loss.of_batch(outputs.float(), self.examples.targets(batch[:count]))
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            with torch.no_grad():
                if step.is_plain:
                    torch._foreach_add_(parameters, gradients, alpha=-step.lr)
                else:
                    descents = [part[None] for part in torch._foreach_mul(gradients, step.lr)]
                    step.finish(as_rows, descents, starts, velocities)
            if count == 1:
                self.module.train()  # undoes the hook below


@np.errstate(invalid="ignore", over="ignore")
def _change(before: ModelState, after: ModelState) -> ModelState:
    # A constant buffer may be infinite, as an attention mask is.
    drift = np.where(after.buffers == before.buffers, 0, after.buffers - before.buffers)
    return ModelState(after.parameters - before.parameters, drift)


def _use_running_statistics_for_one_value(part: BatchNorm, inputs: tuple[torch.Tensor]) -> None:
    """A user's last batch may hold one example, which has no variance for BatchNorm to use."""
    if inputs[0].numel() == part.num_features:
        part.eval()
