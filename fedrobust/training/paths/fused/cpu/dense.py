"""Kernels for shapes that the general ones suit badly. Sums keep their order, and their bits."""

from functools import cache
from typing import Any

import numpy as np
from numba import uintp

from fedrobust.training.paths.fused.blocks import NO_WINNER, Block
from fedrobust.training.paths.fused.cpu.backward import step_biases
from fedrobust.training.paths.fused.cpu.forward import finish_strip
from fedrobust.training.paths.fused.cpu.machine import LANES, Kernel, product_tile, specialized
from fedrobust.training.paths.fused.cpu.tiles import add_outer, aligned_scratch, load, store

# More weights than a second-level cache holds.
LARGE_LINEAR = 1 << 17
FEATURES_AT_ONCE = 32


def is_large(linear: Block) -> bool:
    return linear.channels * linear.outputs >= LARGE_LINEAR


def is_narrow(convolution: Block) -> bool:
    return convolution.pool == 1 and convolution.channels <= 3 and convolution.outputs % LANES == 0


@cache
def large_linear_forward_kernel(block: Block, batch_size: int) -> Kernel:
    """Like `forward_kernel`, but read the weights once, in the order in which they are stored."""
    features, outputs, relu = block.channels, block.outputs, block.relu
    rows, width = product_tile(batch_size, outputs, exact=True)

    def forward(
        inputs: Any, weights: Any, weights_at: int, parameters: Any, biases_at: int,
        counts: Any, activations: Any, winners: Any,
    ) -> None:  # fmt: skip
        sums = aligned_scratch(batch_size * outputs)
        for user in range(len(counts)):
            x, w, biases = inputs[user], weights[user], parameters[user, biases_at:]
            for at in range(batch_size * outputs):
                sums[at] = 0
            for first in range(0, features, FEATURES_AT_ONCE):
                for example in range(0, counts[user], rows):
                    for output in range(0, outputs, width):
                        total = load(sums, example * outputs + output, outputs, rows, width)
                        for k in range(first, min(first + FEATURES_AT_ONCE, features)):
                            taps = load(w, weights_at + k * outputs + output, 0, 1, width)
                            x_at = example * features + k
                            total = add_outer(x, x_at, features, taps, total, False)
                        store(sums, example * outputs + output, outputs, total)
            y, won = activations[user], winners[user]
            finish_strip(sums, 0, biases, y, won, 0, counts[user], outputs, 1, relu)

    return specialized(forward)


@cache
def narrow_weight_step_kernel(block: Block) -> Kernel:
    """Step an unpooled convolution on few channels, with outputs in the lanes.

    Without pooling about half the outputs have a gradient, and listing them would cost more than
    their short patches do.
    """
    channels, outputs, has_bias = block.channels, block.outputs, block.bias
    kernel_height, patch, image = block.kernel_height, block.patch_size, block.input_size
    out_height, out_width = block.out_height, block.out_width
    line, run = block.width * channels, block.kernel_width * channels
    rows, width = product_tile(run, outputs, exact=True)

    def step(
        inputs: Any, parameters: Any, weights_at: int, biases_at: int,
        counts: Any, gradients: Any, winners: Any,
    ) -> None:  # fmt: skip
        changes = aligned_scratch(patch * outputs)
        for user in range(len(counts)):
            x, w, dy, won = inputs[user], parameters[user], gradients[user], winners[user]
            for at in range(patch * outputs):
                changes[at] = 0
            for strip in range(counts[user] * out_height):
                top = strip // out_height * image + strip % out_height * line
                dy_at = strip * out_width * outputs
                for index in range(out_width * outputs):
                    at = uintp(dy_at + index)
                    gradient = dy[at]
                    dy[at] = np.float32(0) if won[at] == NO_WINNER else gradient
                for kernel_row in range(kernel_height):
                    for k in range(0, run, rows):
                        for output in range(0, outputs, width):
                            w_at = (kernel_row * run + k) * outputs + output
                            change = load(changes, w_at, outputs, rows, width)
                            for column in range(out_width):
                                errors = load(dy, dy_at + column * outputs + output, 0, 1, width)
                                x_at = top + kernel_row * line + column * channels + k
                                change = add_outer(x, x_at, 1, errors, change, False)
                            store(changes, w_at, outputs, change)
            for index in range(patch * outputs):
                w[uintp(weights_at + index)] += changes[index]
            if has_bias:
                step_biases(w, biases_at, dy, won, counts[user] * out_height * out_width, outputs)

    return specialized(step)
