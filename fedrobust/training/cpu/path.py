"""Runs a chain of blocks on the CPU kernels, a cache-sized group of users at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust.models.state import ModelState
from fedrobust.training.batched import group_size
from fedrobust.training.cpu import backward, forward
from fedrobust.training.cpu.machine import HAS_BF16, LANES
from fedrobust.training.fused import ALIGNMENT, FusedPath, PlacedBlock, round_up
from fedrobust.training.path import Workload

BYTES_PER_GROUP = 1 << 20
EXAMPLES_PER_EVALUATION = 48
EVALUATIONS_PER_CHUNK = 32

Rows = NDArray[Any]


class NumbaPath(FusedPath):
    name = "fused CPU kernels"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, conv_multiple=1)
        bf16 = self.precision == "bf16" and HAS_BF16
        floats = self.row_size + sum(
            2 * workload.batch_size * placed.block.input_size for placed in self.chain
        )
        capacity = group_size(BYTES_PER_GROUP, 4 * floats, workload.largest_cohort)
        self.parameters = torch.zeros(capacity, self.row_size)
        self.step = self._step
        self._rows_of_parameters = self.parameters.numpy()
        self._training = _stages(self.chain, capacity, workload.batch_size, bf16)
        self._evaluation = _stages(self.chain, 1, EXAMPLES_PER_EVALUATION, bf16)
        if not any(stage.pairs for stage in self._training):
            self.precision = "float32"

        self._features = self.examples.features.flatten(1).numpy()
        self._features.flags.writeable = False
        self._labels = self.examples.labels.numpy()
        self._scaling = (
            self.examples.factor.flatten().numpy(),
            self.examples.offset.flatten().numpy(),
        )
        first, last = self.chain[0].block, self.chain[-1].block
        channels = 1 if first.is_linear else first.channels
        self._gather = forward.gather_kernel(
            first.input_size // channels, channels, self._features.dtype.name
        )
        self._descend = backward.loss_kernel(self.classes, last.outputs)

    def logits(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        parameters = self.pack(torch.from_numpy(state.parameters))[None].numpy()
        outputs = self._evaluation[-1].outputs.reshape(EXAMPLES_PER_EVALUATION, -1)
        for chunk in rows.split(EXAMPLES_PER_EVALUATION * EVALUATIONS_PER_CHUNK):
            logits, chunk_rows = np.empty((len(chunk), self.classes), np.float32), chunk.numpy()
            for first in range(0, len(chunk), EXAMPLES_PER_EVALUATION):
                part = chunk_rows[first : first + EXAMPLES_PER_EVALUATION]
                self._forward(self._evaluation, parameters, part[None], np.array([len(part)]))
                logits[first : first + len(part)] = outputs[: len(part), : self.classes]
            yield torch.from_numpy(logits)

    def _forward(self, stages: "list[_Stage]", parameters: Rows, rows: Rows, counts: Rows) -> None:
        self._gather(self._features, *self._scaling, rows, counts, stages[0].inputs)
        for stage in stages:
            stage.forward(parameters, counts)

    def _step(self, rows: torch.Tensor, rates: torch.Tensor) -> None:
        batch_rows, batch_rates, last = rows.numpy(), rates.numpy(), self._training[-1]
        counts = (batch_rates != 0).sum(axis=1)
        self._forward(self._training, self._rows_of_parameters, batch_rows, counts)
        self._descend(last.outputs, self._labels, batch_rows, batch_rates, counts, last.gradients)
        for stage in reversed(self._training):
            stage.backward(self._rows_of_parameters, counts)


class _Stage:
    """One block's kernels and buffers. The kernels see its padding as part of the image."""

    def __init__(
        self, placed: PlacedBlock, before: "_Stage | None", users: int, batch_size: int, bf16: bool
    ) -> None:
        def buffer(*shape: int, dtype: torch.dtype = torch.float32) -> Rows:
            # PyTorch aligns its memory to cache lines, and NumPy does not.
            return torch.zeros(users, round_up(math.prod(shape), ALIGNMENT), dtype=dtype).numpy()

        given = placed.block
        block = replace(
            given,
            height=given.height + 2 * given.pad_height,
            width=given.width + 2 * given.pad_width,
            pad_height=0,
            pad_width=0,
        )
        self._placed, self._block, self._batch_size = placed, block, batch_size
        self.inputs: Rows = before.outputs if before else buffer(batch_size, given.input_size)
        self.outputs = buffer(batch_size, block.output_size)
        self.gradients = buffer(batch_size, block.output_size)
        self._winners = buffer(batch_size, block.output_size, dtype=torch.uint8)
        self._input_gradients: Rows = before.gradients if before else buffer(0)
        self._propagate = before is not None

        self._padded = block != given
        self._x, self._dx = self.inputs, self._input_gradients
        if self._padded:
            self._x, self._dx = (buffer(batch_size, block.input_size) for _ in range(2))

        # Repacking the operands pays only where each weight is used many times: in convolutions.
        self.pairs = (
            bf16 and not block.is_linear and block.channels % 2 == 0 and block.outputs >= LANES
        )
        if self.pairs:
            self._paired_inputs = buffer(batch_size, block.input_size // 2)
            self._paired_weights = buffer(block.patch_size // 2, block.outputs)

        if given.is_linear:
            # A linear layer on a batch is a 1x1 convolution on one image of examples.
            self._forward = forward.forward_kernel(replace(block, width=batch_size), False)
            self._backward = backward.linear_kernel(block, batch_size, self._propagate)
            self._one_image_each = np.ones(users, np.int64)
        else:
            self._forward = forward.forward_kernel(block, self.pairs)
            self._backward = backward.convolution_kernel(block, self._propagate)

    def forward(self, parameters: Rows, counts: Rows) -> None:
        block, placed, users = self._block, self._placed, len(counts)
        x, weights, weights_at = self._x, parameters, placed.weights_at
        if self._padded:
            self._interior(x)[:users] = self._images(self.inputs)[:users]
        if self.pairs:
            length = counts.max() * block.input_size
            forward.pair_kernel(1)(x[:users], 0, length, self._paired_inputs)
            length = block.patch_size * block.outputs
            forward.pair_kernel(block.outputs)(
                weights[:users], weights_at, length, self._paired_weights
            )
            x, weights, weights_at = self._paired_inputs, self._paired_weights, 0
        images = self._one_image_each[:users] if placed.block.is_linear else counts
        self._forward(
            x,
            weights,
            weights_at,
            parameters,
            placed.biases_at,
            images,
            self.outputs,
            self._winners,
        )

    def backward(self, parameters: Rows, counts: Rows) -> None:
        placed = self._placed
        self._backward(
            self._x, parameters, placed.weights_at, placed.biases_at,
            counts, self.gradients, self._winners, self._dx,
        )  # fmt: skip
        if self._padded and self._propagate:
            self._images(self._input_gradients)[:] = self._interior(self._dx)

    def _images(self, rows: Rows, padded: bool = False) -> Rows:
        block = self._block if padded else self._placed.block
        used = rows[:, : self._batch_size * block.input_size]
        return used.reshape(len(rows), -1, block.height, block.width, block.channels)

    def _interior(self, rows: Rows) -> Rows:
        block = self._placed.block
        down = slice(block.pad_height, block.pad_height + block.height)
        across = slice(block.pad_width, block.pad_width + block.width)
        return self._images(rows, padded=True)[:, :, down, across]


def _stages(chain: list[PlacedBlock], users: int, batch_size: int, bf16: bool) -> list[_Stage]:
    stages: list[_Stage] = []
    for placed in chain:
        stages.append(_Stage(placed, stages[-1] if stages else None, users, batch_size, bf16))
    return stages
