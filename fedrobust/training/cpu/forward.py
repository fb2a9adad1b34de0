"""Kernels of the forward pass. Each takes arrays with one row per user."""

from functools import cache
from typing import Any

import numpy as np
from numba import uintp

from fedrobust.training.blocks import NO_WINNER, Block
from fedrobust.training.cpu.machine import Kernel, product_tile, specialized
from fedrobust.training.cpu.tiles import add_outer, load, store, zeros

# Indices are cast to `uintp` in inner loops: Numba's check for negative ones stops vectorisation.


@cache
def gather_kernel(pixels: int, channels: int, dtype: str) -> Kernel:
    """Fetch and scale the examples of a step, with channels last."""
    stored = np.dtype(dtype).type

    def gather(features: Any, factor: Any, offset: Any, rows: Any, counts: Any, out: Any) -> None:
        for user in range(len(rows)):
            for example in range(counts[user]):
                raw, start = features[rows[user, example]], example * pixels * channels
                for pixel in range(pixels):
                    for channel in range(channels):
                        at = uintp(channel * pixels + pixel)
                        value = np.float32(stored(raw[at])) * factor[at] + offset[at]
                        out[user, uintp(start + pixel * channels + channel)] = value

    return specialized(gather)


@cache
def pair_kernel(gap: int) -> Kernel:
    """Round to bfloat16, and pack numbers `gap` apart into one 32-bit word."""

    def pair(source: Any, start: int, length: int, target: Any) -> None:
        for user in range(len(source)):
            bits, words = source[user, start:].view(np.uint32), target[user].view(np.uint32)
            for run in range(length // (2 * gap)):
                for index in range(gap):
                    low = bits[uintp(2 * run * gap + index)]
                    high = bits[uintp((2 * run + 1) * gap + index)]
                    rounded = (low + 0x8000) >> 16 & 0xFFFF | (high + 0x8000) & 0xFFFF0000
                    words[uintp(run * gap + index)] = rounded

    return specialized(pair)


@cache
def forward_kernel(block: Block, pairs: bool) -> Kernel:
    """Convolve, pool, add the bias and apply the ReLU, noting which input won each window.

    The block must have no padding left. With `pairs`, inputs and weights come from `pair_kernel`.
    """
    channels = block.channels // 2 if pairs else block.channels
    outputs, pool, relu = block.outputs, block.pool, block.relu
    height, kernel_height = block.height, block.kernel_height
    out_height, out_width = block.out_height, block.out_width
    line, run, columns = block.width * channels, block.kernel_width * channels, out_width * pool
    rows, width = product_tile(columns, outputs, exact=False, whole_vectors=pairs)

    def forward(
        inputs: Any, weights: Any, weights_at: int, parameters: Any, biases_at: int,
        counts: Any, activations: Any, winners: Any,
    ) -> None:  # fmt: skip
        sums = np.empty(pool * columns * outputs, np.float32)
        for user in range(len(counts)):
            x, w, biases = inputs[user], weights[user], parameters[user, biases_at:]
            y, won = activations[user], winners[user]
            for strip in range(counts[user] * out_height):
                top = strip // out_height * height + strip % out_height * pool
                for next_output in range(0, outputs, width):
                    output = min(next_output, outputs - width)
                    for row in range(pool):
                        for next_column in range(0, columns, rows):
                            column = min(next_column, columns - rows)
                            total = zeros(rows, width)
                            for kernel_row in range(kernel_height):
                                x_at = (top + row + kernel_row) * line + column * channels
                                w_at = weights_at + kernel_row * run * outputs + output
                                for k in range(run):
                                    taps = load(w, w_at + k * outputs, 0, 1, width)
                                    total = add_outer(x, x_at + k, channels, taps, total, pairs)
                            store(sums, (row * columns + column) * outputs + output, outputs, total)
                for window in range(out_width):
                    y_at = (strip * out_width + window) * outputs
                    for output in range(outputs):
                        corner = window * pool * outputs + output
                        best, winner = sums[uintp(corner)], 0
                        for place in range(1, pool * pool):
                            shift = (place // pool * columns + place % pool) * outputs
                            value = sums[uintp(corner + shift)]
                            wins = (value > best) | (value != value)  # NaN must not be lost
                            best, winner = value if wins else best, place if wins else winner
                        best += biases[output]
                        dead = relu & (best <= 0)
                        y[uintp(y_at + output)] = np.float32(0) if dead else best
                        won[uintp(y_at + output)] = NO_WINNER if dead else winner

    return specialized(forward)
