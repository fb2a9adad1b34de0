"""Each block's compiled kernels, with the buffers that connect it to its neighbours."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedrobust.training.paths.fused.blocks import Block
from fedrobust.training.paths.fused.cpu import backward, dense, forward, sparse_backward
from fedrobust.training.paths.fused.cpu.dropout import dropout_kernel
from fedrobust.training.paths.fused.cpu.machine import LANES
from fedrobust.training.paths.fused.path import ALIGNMENT, PlacedBlock, round_up

# An array with one row per user.
Rows = NDArray[Any]


class Stage:
    """The kernels see a block's zero padding as part of a larger image."""

    def __init__(
        self, placed: PlacedBlock, before: "Stage | None", users: int, batch_size: int, bf16: bool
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
        self._placed, self._batch_size = placed, batch_size
        self._block: Block = block
        self.inputs: Rows = before.outputs if before else buffer(batch_size, given.input_size)
        self.outputs: Rows = buffer(batch_size, block.output_size)
        self.gradients: Rows = buffer(batch_size, block.output_size)
        # With room to spare, because kernels read these 64 at a time.
        self._winners: Rows = buffer(batch_size * block.output_size + 64, dtype=torch.uint8)
        self._input_gradients: Rows = before.gradients if before else buffer(0)
        self._input_winners: Rows = before._winners if before else buffer(0, dtype=torch.uint8)
        self._propagate = before is not None
        self._dropouts = [
            dropout_kernel(mask, given.input_size, self._propagate) for mask in placed.masks
        ]

        self._padded = block != given
        self._x, self._dx = self.inputs, self._input_gradients
        if self._padded:
            self._x = buffer(batch_size, block.input_size)
            self._dx = buffer(batch_size, block.input_size)

        # Repacking the operands pays only where each weight is used many times: in convolutions.
        self.pairs = (
            bf16 and not block.is_linear and block.channels % 2 == 0 and block.outputs >= LANES
        )
        if self.pairs:
            self._paired_inputs = buffer(batch_size, block.input_size // 2)
            self._paired_weights = buffer(block.patch_size // 2, block.outputs)

        # A small linear layer on a batch is a 1x1 convolution on one image of examples.
        self._is_one_image = given.is_linear and not dense.is_large(block)
        if given.is_linear:
            if self._is_one_image:
                self._forward = forward.forward_kernel(replace(block, width=batch_size), False)
            else:
                self._forward = dense.large_linear_forward_kernel(block, batch_size)
            self._backward = backward.linear_kernel(block, batch_size, self._propagate)
            self._one_image_each = np.ones(users, np.int64)
        else:
            sparse = before is not None and before._block.relu and block.outputs >= 2 * LANES
            kernel = forward.sparse_forward_kernel if sparse else forward.forward_kernel
            self._forward = kernel(block, self.pairs)
            if dense.is_narrow(block):
                self._backward = dense.narrow_weight_step_kernel(block)
            else:
                self._backward = sparse_backward.weight_step_kernel(block)
            self._input_gradient = sparse_backward.input_gradient_kernel(block)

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
        images = self._one_image_each[:users] if self._is_one_image else counts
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
        placed, flowing = self._placed, (counts, self.gradients, self._winners)
        arguments = (self._x, parameters, placed.weights_at, placed.biases_at, *flowing)
        if placed.block.is_linear:
            self._backward(*arguments, self._dx)
            return
        if self._propagate:  # first, while the weights are still those of the forward pass
            self._input_gradient(parameters, placed.weights_at, *flowing, self._dx)
            if self._padded:
                self._images(self._input_gradients)[:] = self._interior(self._dx)
        self._backward(*arguments)

    def drop_inputs(self, keys: Rows, counts: Rows) -> None:
        for drop in self._dropouts:
            drop(keys, counts, self.inputs, self._input_winners)

    def drop_input_gradients(self, keys: Rows, counts: Rows) -> None:
        if self._propagate:
            for drop in self._dropouts:
                drop(keys, counts, self._input_gradients, self._input_winners)

    def _images(self, rows: Rows, padded: bool = False) -> Rows:
        block = self._block if padded else self._placed.block
        used = rows[:, : self._batch_size * block.input_size]
        return used.reshape(len(rows), -1, block.height, block.width, block.channels)

    def _interior(self, rows: Rows) -> Rows:
        block = self._placed.block
        down = slice(block.pad_height, block.pad_height + block.height)
        across = slice(block.pad_width, block.pad_width + block.width)
        return self._images(rows, padded=True)[:, :, down, across]


def build_stages(chain: list[PlacedBlock], users: int, batch_size: int, bf16: bool) -> list[Stage]:
    stages: list[Stage] = []
    for placed in chain:
        stages.append(Stage(placed, stages[-1] if stages else None, users, batch_size, bf16))
    return stages
