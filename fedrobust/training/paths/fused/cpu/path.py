"""Runs a chain of blocks on the CPU kernels, a cache-sized group of users per thread."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from fedrobust._util.arrays import ModelState
from fedrobust.training.paths.base import Workload
from fedrobust.training.paths.batched import Workspace, group_size
from fedrobust.training.paths.fused.cpu import backward, forward
from fedrobust.training.paths.fused.cpu.machine import HAS_BF16
from fedrobust.training.paths.fused.cpu.stage import Rows, Stage, build_stages
from fedrobust.training.paths.fused.path import FusedPath
from fedrobust.training.paths.threads import map_in_order, one_torch_thread

BYTES_PER_GROUP = 1 << 20
# Threads share the interpreter between kernels, so each needs this many multiply-adds a step.
STEP_SIZE_PER_THREAD = 2_000_000
EXAMPLES_PER_EVALUATION = 48
EVALUATIONS_PER_CHUNK = 16
# These still fit the second-level cache.
LOGITS_PER_CHUNK = 1 << 18


class NumbaPath(FusedPath):
    name = "fused CPU kernels"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, conv_multiple=1)
        blocks, batch_size = [placed.block for placed in self.chain], workload.batch_size
        floats = self.row_size + sum(2 * batch_size * block.input_size for block in blocks)
        capacity = group_size(BYTES_PER_GROUP, 4 * floats, workload.largest_cohort)
        per_example = sum(block.output_size * block.pool**2 * block.patch_size for block in blocks)
        useful_threads = capacity * batch_size * per_example // STEP_SIZE_PER_THREAD
        threads = range(max(1, min(torch.get_num_threads(), useful_threads)))

        bf16 = self.precision == "bf16" and HAS_BF16
        self.workspaces = []
        for _ in threads:
            parameters = torch.zeros(capacity, self.row_size)
            stages = build_stages(self.chain, capacity, batch_size, bf16)
            keys = torch.zeros(capacity, dtype=torch.int32) if self.has_dropout else None
            step = partial(self._step, stages, parameters.numpy(), keys)
            self.workspaces.append(Workspace(parameters, step, keys))
        self._evaluators = [
            build_stages(self.chain, 1, EXAMPLES_PER_EVALUATION, bf16) for _ in threads
        ]
        if not any(stage.pairs for stage in stages):
            self.precision = "float32"

        examples = self.examples
        self._features, self._labels = examples.features.flatten(1).numpy(), examples.labels.numpy()
        self._scaling = examples.factor.flatten().numpy(), examples.offset.flatten().numpy()
        channels = 1 if blocks[0].is_linear else blocks[0].channels
        pixels = blocks[0].input_size // channels
        stored = self._features.dtype.name
        self._gather = forward.gather_kernel(pixels, channels, stored, examples.has_gaps)
        self._descend = backward.loss_kernel(self.classes, blocks[-1].outputs)

    train = one_torch_thread()(FusedPath.train)

    def last_layer(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        parameters = self.pack(self._on_device(state.parameters))[None].numpy()

        def predict(stages: list[Stage], chunk: torch.Tensor) -> torch.Tensor:
            outputs = stages[-1].outputs.reshape(EXAMPLES_PER_EVALUATION, -1)
            logits, chunk_rows = np.empty((len(chunk), self.classes), np.float32), chunk.numpy()
            for first in range(0, len(chunk), EXAMPLES_PER_EVALUATION):
                part = chunk_rows[first : first + EXAMPLES_PER_EVALUATION]
                self._forward(stages, parameters, part[None], np.array([len(part)]))
                logits[first : first + len(part)] = outputs[: len(part), : self.classes]
            return torch.from_numpy(logits)

        size = EXAMPLES_PER_EVALUATION * EVALUATIONS_PER_CHUNK
        if len(self._evaluators) == 1:  # no threads to balance, and each chunk costs some Python
            size *= max(1, LOGITS_PER_CHUNK // (size * self.classes))
        chunks = rows.split(size)
        with one_torch_thread():
            yield from map_in_order(predict, self._evaluators, chunks)

    def _forward(
        self, stages: list[Stage], parameters: Rows, rows: Rows, counts: Rows,
        keys: Rows | None = None,
    ) -> None:  # fmt: skip
        self._gather(self._features, *self._scaling, rows, counts, stages[0].inputs)
        for stage in stages:
            if keys is not None:
                stage.drop_inputs(keys, counts)
            stage.forward(parameters, counts)

    def _step(
        self, stages: list[Stage], parameters: Rows, keys: torch.Tensor | None,
        rows: torch.Tensor, rates: torch.Tensor,
    ) -> None:  # fmt: skip
        batch_rows, batch_rates, last = rows.numpy(), rates.numpy(), stages[-1]
        counts = (batch_rates != 0).sum(axis=1)
        step_keys = keys.numpy() if keys is not None and self.dropout_is_on else None
        self._forward(stages, parameters, batch_rows, counts, step_keys)
        self._descend(last.outputs, self._labels, batch_rows, batch_rates, counts, last.gradients)
        for stage in reversed(stages):
            stage.backward(parameters, counts)
            if step_keys is not None:
                stage.drop_input_gradients(step_keys, counts)
