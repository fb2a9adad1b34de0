"""The reference path: plain PyTorch, one user after another. It trains any model."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fedrobust.models.state import ModelState, read_state, trainable, write_state
from fedrobust.training.path import CohortUpdate, TrainingPath
from fedrobust.training.schedule import Schedule


class LoopPath(TrainingPath):
    name = "per-user loop"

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
                failed[user] = not np.isfinite(np.r_[trained.parameters, trained.buffers]).all()
                if not failed[user]:
                    parameters += float(weights[user]) * (trained.parameters - state.parameters)
                    buffers += weights[user] * (trained.buffers - state.buffers)
        return CohortUpdate(ModelState(parameters, buffers), failed)

    def _step(self, rows: torch.Tensor, lr: float) -> None:
        parameters: list[torch.Tensor] = list(trainable(self.module).values())
        with self.autocast():
            logits = self.module(self.examples.inputs(rows))
            loss = functional.cross_entropy(logits, self.examples.labels[rows])
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-lr)
