"""Turns a chain of blocks into buffers and a list of kernel launches."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from fedrobust.training.examples import Examples
from fedrobust.training.paths.fused.blocks import Block
from fedrobust.training.paths.fused.gpu import inputs, kernels
from fedrobust.training.paths.fused.gpu.tiles import (
    POSITIONS_PER_SPLIT,
    Tiler,
    has_aligned_channels,
)
from fedrobust.training.paths.fused.masks import Mask
from fedrobust.training.paths.fused.path import PlacedBlock

PROGRAMS_PER_USER = 16
NUMBERS_PER_PROGRAM = 1024
# Stated, so that speed and rounding do not follow Triton's default.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


class Launch(NamedTuple):
    kernel: Any
    tiles: tuple[int, int]
    arguments: tuple[torch.Tensor, ...]
    constants: Mapping[str, float]
    options: Mapping[str, int] = {}

    def run(self, users: int, first_tiles: int | None = None) -> None:
        grid = (first_tiles or self.tiles[0], self.tiles[1], users)
        self.kernel[grid](*self.arguments, **self.constants, **self.options, **COMPILER_OPTIONS)


class Network:
    """A chain of blocks for a fixed number of users and examples.

    Args:
        weights: One row of float32 parameters per user.
        operands: The same in the precision of the matrix products. May be `weights` itself.
        dropout_is_on: One number, which is 0 while training is to go without dropout.
    """

    def __init__(
        self,
        chain: list[PlacedBlock],
        weights: torch.Tensor,
        operands: torch.Tensor,
        dropout_is_on: torch.Tensor,
        batch_size: int,
        training: bool,
    ) -> None:
        self._chain, self._weights, self._operands = chain, weights, operands
        self._dropout_is_on, self._batch_size = dropout_is_on, batch_size
        self._tiler = Tiler(len(weights), batch_size, operands.element_size(), training)
        blocks = [placed.block for placed in chain]
        self.rates = self._buffer(1, torch.float32)
        self._rows = self._buffer(1, torch.int64)
        self.activations = [self._buffer(block.input_size, operands.dtype) for block in blocks]
        self.activations.append(self._buffer(blocks[-1].outputs, torch.float32))
        self._winners = [
            self._buffer(block.output_size if training else 1, torch.int8) for block in blocks
        ]
        self.keys = weights.new_zeros(len(weights), dtype=torch.int32)
        self.forward: list[Launch] = []
        for index, placed in enumerate(chain):
            if training:
                self.forward += [self._dropout(index, mask) for mask in placed.masks]
            self.forward.append(self._forward(index, training))

    def gather(self, examples: Examples, rows: torch.Tensor, rates: torch.Tensor) -> Launch:
        """Return the launch that starts a training step."""
        first = self._chain[0].block
        channels = 1 if first.is_linear else first.channels
        source = examples.features.contiguous(), examples.factor, examples.offset
        return Launch(
            inputs.gather,
            (cdiv(self._batch_size * first.input_size, NUMBERS_PER_PROGRAM), 1),
            (rows, rates, self._rows, self.rates, *source, self.activations[0]),
            {"B": self._batch_size, "SIZE": first.input_size, "CHANNELS": channels}
            | {"HAS_GAPS": examples.has_gaps, "T": NUMBERS_PER_PROGRAM},
        )

    def backward(self, labels: torch.Tensor, classes: int) -> list[Launch]:
        """Return the launches that follow `forward` in a training step."""
        blocks = [placed.block for placed in self._chain]
        gradients = [
            self._buffer(block.output_size * block.pool**2, self._operands.dtype)
            for block in blocks
        ]
        width = next_power_of_2(blocks[-1].outputs)
        examples = min(16, cdiv(4096, width))
        logits, winners = self.activations[-1], self._winners[-1]
        launches = [
            Launch(
                kernels.loss_gradient,
                (cdiv(self._batch_size, examples), 1),
                (self.rates, self._rows, labels, logits, winners, gradients[-1]),
                {"B": self._batch_size, "O": blocks[-1].outputs, "CLASSES": classes}
                | {"TB": examples, "TO": width},
            )
        ]
        for index in reversed(range(len(blocks))):
            if index:  # first, while the weights are still those of the forward pass
                launches.append(self._input_gradient(index, gradients[index], gradients[index - 1]))
            launches += self._weight_step(index, gradients[index])
        return launches

    def _dropout(self, index: int, mask: Mask) -> Launch:
        size = self._chain[index].block.input_size
        winners = self._winners[max(index - 1, 0)]  # the model's own inputs have none to mark
        return Launch(
            inputs.dropout,
            (cdiv(self._batch_size * size, NUMBERS_PER_PROGRAM), 1),
            (self.rates, self._dropout_is_on, self.keys, self.activations[index], winners),
            {"B": self._batch_size, "SIZE": size, "UNITS": mask.units, "SALT": mask.salt}
            | {"THRESHOLD": mask.threshold, "GAIN": mask.gain, "MARK": index > 0}
            | {"T": NUMBERS_PER_PROGRAM},
        )

    def _forward(self, index: int, training: bool) -> Launch:
        block = self._chain[index].block
        windows = self._batch_size * block.out_height * block.out_width
        tiles, options = self._tiler.forward(block)
        images, outputs = self.activations[index : index + 2]
        return Launch(
            kernels.forward,
            (cdiv(windows, tiles["TWINDOWS"]), cdiv(block.outputs, tiles["TO"])),
            (self.rates, images, *self._parameters(index), outputs, self._winners[index]),
            self._sizes(block) | tiles | {"RELU": block.relu, "TRAINING": training},
            options,
        )

    def _input_gradient(self, index: int, gradients: torch.Tensor, earlier: torch.Tensor) -> Launch:
        block, before = self._chain[index].block, self._chain[index - 1].block
        positions = self._batch_size * block.height * block.width
        tiles, options = self._tiler.input_gradient(block)
        unpooling = {
            "O_BEFORE": before.outputs,
            "OW_BEFORE": before.out_width,
            "P_BEFORE": before.pool,
            "GAIN": math.prod(mask.gain for mask in self._chain[index].masks),
        }
        operands, winners = self._parameters(index)[1], self._winners[index - 1]
        return Launch(
            kernels.input_gradient,
            (cdiv(positions, tiles["TM"]), cdiv(block.channels, tiles["TI"])),
            (self.rates, gradients, operands, winners, earlier, self._dropout_is_on),
            self._sizes(block) | tiles | unpooling,
            options,
        )

    def _weight_step(self, index: int, gradients: torch.Tensor) -> list[Launch]:
        block = self._chain[index].block
        positions = self._batch_size * block.out_height * block.out_width * block.pool**2
        bias_apart = block.bias and has_aligned_channels(block)
        rows = block.patch_size + block.bias - bias_apart
        tiles, options = self._tiler.weight_step(block, rows, positions)
        programs = (cdiv(rows, tiles["TK"]) + bias_apart) * cdiv(block.outputs, tiles["TO"])
        splits = max(1, min(positions // POSITIONS_PER_SPLIT, PROGRAMS_PER_USER // programs))
        size = (block.patch_size + block.bias) * block.outputs
        partials = self._weights.new_zeros(len(self._weights), splits * size if splits > 1 else 1)
        variant = {"BIAS": int(block.bias), "BIAS_APART": int(bias_apart), "SPLITS": splits}
        step = Launch(
            kernels.weight_step,
            (programs, splits),
            (self.rates, self.activations[index], gradients, *self._parameters(index), partials),
            self._sizes(block) | tiles | variant,
            options,
        )
        finish = Launch(
            kernels.finish_step,
            (cdiv(size, 256), 1),
            (self.rates, partials, *self._parameters(index)),
            {"B": self._batch_size, "ROW": self._weights.shape[1]}
            | {"SIZE": size, "SPLITS": splits, "T": 256},
        )
        return [step, finish] if splits > 1 else [step]

    def _parameters(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = self._chain[index].weights_at
        return self._weights[:, start:], self._operands[:, start:]

    def _sizes(self, block: Block) -> dict[str, int]:
        return {
            "B": self._batch_size, "ROW": self._weights.shape[1],
            "H": block.height, "W": block.width, "I": block.channels, "O": block.outputs,
            "KH": block.kernel_height, "KW": block.kernel_width,
            "PH": block.pad_height, "PW": block.pad_width,
            "P": block.pool, "OH": block.out_height, "OW": block.out_width,
        }  # fmt: skip

    def _buffer(self, per_example: int, dtype: torch.dtype) -> torch.Tensor:
        return self._weights.new_zeros(
            len(self._weights), self._batch_size, per_example, dtype=dtype
        )
