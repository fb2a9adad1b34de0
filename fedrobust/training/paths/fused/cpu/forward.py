"""Kernels of the forward pass. Each takes arrays with one row per user."""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import njit, uintp

from fedrobust.training.paths.fused.blocks import NO_WINNER, Block
from fedrobust.training.paths.fused.cpu.machine import (
    SUMS_IN_FLIGHT,
    Kernel,
    product_tile,
    specialized,
    vector_lengths,
)
from fedrobust.training.paths.fused.cpu.tiles import add_outer, aligned_scratch, load, store, zeros

# Indices are cast to `uintp` in inner loops: Numba's check for negative ones stops vectorisation.


@cache
def gather_kernel(pixels: int, channels: int, dtype: str, has_gaps: bool) -> Kernel:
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
                        if has_gaps and value != value:
                            value = np.float32(0)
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
        sums = aligned_scratch(pool * columns * outputs)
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
                y_at = strip * out_width * outputs
                finish_strip(sums, 0, biases, y, won, y_at, out_width, outputs, pool, relu)

    return specialized(forward)


@cache
def sparse_forward_kernel(block: Block, pairs: bool) -> Kernel:
    """The same as `forward_kernel`, but skip inputs that are zero across a whole tile.

    After a ReLU most are: six in seven in the paper's ConvNet. Sums keep their order.
    """
    channels = block.channels // 2 if pairs else block.channels
    outputs, pool, relu = block.outputs, block.pool, block.relu
    height, kernel_height, kernel_width = block.height, block.kernel_height, block.kernel_width
    out_height, out_width = block.out_height, block.out_width
    line, run, columns = block.width * channels, kernel_width * channels, out_width * pool
    # A narrow tile is all zeros more often, so take just enough sums to keep the CPU busy.
    width = product_tile(2, outputs, exact=False, whole_vectors=pairs)[1]
    enough = math.ceil(SUMS_IN_FLIGHT / len(vector_lengths(width)))
    rows = max(size for size in range(1, enough + 1) if columns % size == 0)
    anchors = block.width - rows + 1

    def forward(
        inputs: Any, weights: Any, weights_at: int, parameters: Any, biases_at: int,
        counts: Any, activations: Any, winners: Any,
    ) -> None:  # fmt: skip
        sums = aligned_scratch(out_height * pool * columns * outputs)
        flags = np.empty(anchors * channels, np.uint8)
        listed = np.empty((height, line + 1), np.uint32)
        firsts = np.empty((height, anchors + 1), np.uint32)
        for user in range(len(counts)):
            x, w, biases = inputs[user], weights[user], parameters[user, biases_at:]
            y, won = activations[user], winners[user]
            for example in range(counts[user]):
                for row in range(height):
                    start = (example * height + row) * line
                    _list_live(x, start, flags, listed, firsts, row, anchors, channels, rows)
                # One kernel row at a time, so that its weights stay in the first-level cache.
                for next_output in range(0, outputs, width):
                    output = min(next_output, outputs - width)
                    for kernel_row in range(kernel_height):
                        for row in range(out_height * pool):
                            source = uintp(row + kernel_row)
                            x_at = (example * height + row + kernel_row) * line
                            for column in range(0, columns, rows):
                                w_at = weights_at + (kernel_row * run - column * channels) * outputs
                                sum_at = (row * columns + column) * outputs + output
                                total = zeros(rows, width)
                                if kernel_row:
                                    total = load(sums, sum_at, outputs, rows, width)
                                begin = uintp(firsts[source, uintp(column)])
                                end = uintp(firsts[source, uintp(column + kernel_width)])
                                for index in range(begin, end):
                                    k = np.intp(listed[source, index])
                                    taps = load(w, w_at + k * outputs + output, 0, 1, width)
                                    total = add_outer(x, x_at + k, channels, taps, total, pairs)
                                store(sums, sum_at, outputs, total)
                for strip in range(out_height):
                    start = strip * pool * columns * outputs
                    y_at = (example * out_height + strip) * out_width * outputs
                    finish_strip(sums, start, biases, y, won, y_at, out_width, outputs, pool, relu)

    return specialized(forward)


@njit(inline="always")
def _list_live(
    x: Any, start: int, flags: Any, listed: Any, firsts: Any, row: int,
    pixels: int, channels: int, span: int,
) -> None:  # fmt: skip
    """List the places in an image row where a channel is non-zero within `span` pixels."""
    for at in range(pixels * channels):
        live = False
        for shift in range(span):
            live |= x[uintp(start + shift * channels + at)] != 0
        flags[at] = live
    length = uintp(0)
    for pixel in range(pixels):
        firsts[row, pixel] = length
        for channel in range(channels):
            listed[row, length] = pixel * channels + channel
            length += flags[uintp(pixel * channels + channel)]
    firsts[row, pixels] = length


@njit(inline="always")
def finish_strip(
    sums: Any, start: int, biases: Any, y: Any, won: Any, y_at: int,
    windows: int, outputs: int, pool: int, relu: bool,
) -> None:  # fmt: skip
    """Turn `pool` rows of sums into one row of activations and winners."""
    for window in range(windows):
        for output in range(outputs):
            corner = start + window * pool * outputs + output
            best, winner = sums[uintp(corner)], 0
            for place in range(1, pool * pool):
                value = sums[
                    uintp(corner + (place // pool * windows * pool + place % pool) * outputs)
                ]
                wins = (value > best) | (value != value)  # NaN must not be lost
                best, winner = value if wins else best, place if wins else winner
            best += biases[output]
            dead, at = relu & (best <= 0), uintp(y_at + window * outputs + output)
            y[at] = np.float32(0) if dead else best
            won[at] = NO_WINNER if dead else winner
