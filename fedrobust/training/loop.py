"""The reference path: plain PyTorch, one user after another. It trains any model."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fedrobust.models.state import ModelState, read_state, trainable, write_state
from fedrobust.training.path import BatchNorm, CohortUpdate, TrainingPath, Workload
from fedrobust.training.schedule import Schedule


class LoopPath(TrainingPath):
    name = "per-user loop"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        for part in self.module.modules():
            if isinstance(part, BatchNorm):
                part.register_forward_pre_hook(_use_running_statistics_for_one_value)

    def train(
        self, state: ModelState, schedule: Schedule, weights: NDArray[np.float64]
    ) -> CohortUpdate:
        parameters, buffers = np.zeros_like(state.parameters), np.zeros_like(state.buffers)
        failed = np.zeros(len(weights), bool)
        rows = torch.from_numpy(schedule.rows).to(self.device)
        gpus = [self.device.index] if self.device.type == "cuda" else []
        generator = torch.cuda.default_generators[gpus[0]] if gpus else torch.default_generator
        self.module.train()
        with torch.random.fork_rng(gpus):
            for user, first in enumerate(schedule.first_batches):
                write_state(self.module, state)
                generator.manual_seed(int(schedule.keys[user]))
                for batch in range(first, first + schedule.steps[user]):
                    self._step(rows[batch, : schedule.counts[batch]], schedule.lr)
                trained = read_state(self.module)
                with np.errstate(invalid="ignore", over="ignore"):
                    moved = trained.parameters - state.parameters
                    # A constant buffer may be infinite, as an attention mask is.
                    same = trained.buffers == state.buffers
                    drift = np.where(same, 0, trained.buffers - state.buffers)
                failed[user] = not (np.isfinite(moved).all() and np.isfinite(drift).all())
                if not failed[user]:
                    parameters += float(weights[user]) * moved
                    buffers += weights[user] * drift
        return CohortUpdate(ModelState(parameters, buffers), failed)

    def _step(self, rows: torch.Tensor, lr: float) -> None:
        parameters: list[torch.Tensor] = list(trainable(self.module).values())
        with self.autocast():
            logits = self.module(self.examples.inputs(rows))
            loss = functional.cross_entropy(logits, self.examples.labels[rows])
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-lr)
        if len(rows) == 1:
            self.module.train()  # undoes the hook below


def _use_running_statistics_for_one_value(part: BatchNorm, inputs: tuple[torch.Tensor]) -> None:
    """A user's last batch may hold one example, which has no variance for BatchNorm to use."""
    if inputs[0].numel() == part.num_features:
        part.eval()
