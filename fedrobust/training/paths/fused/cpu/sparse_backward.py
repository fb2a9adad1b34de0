"""The backward pass of a convolution, for pooling winners only.

Only winners that passed the ReLU have a gradient: with 2x2 pooling, well under a quarter of the
outputs. Visiting just those saves most of a dense backward pass. It wants one filter a row, where
the weights hold one a column.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import njit, uintp
from numba.cpython.unsafe.numbers import trailing_zeros

from fedrobust.training.paths.fused.blocks import NO_WINNER, Block
from fedrobust.training.paths.fused.cpu.backward import step_biases
from fedrobust.training.paths.fused.cpu.machine import (
    REGISTERS,
    Kernel,
    specialized,
    vector_lengths,
)
from fedrobust.training.paths.fused.cpu.tiles import (
    add_scaled,
    aligned_scratch,
    differing_bytes,
    load,
    store,
    transposed,
    zeros,
)

# About what a first-level cache holds.
INPUTS_AT_ONCE = 10_000


@cache
def input_gradient_kernel(block: Block) -> Kernel:
    """Write the gradient of the inputs: at each position, the sum of the filters that won there."""
    channels, outputs, pool = block.channels, block.outputs, block.pool
    kernel_height, patch, image = block.kernel_height, block.patch_size, block.input_size
    out_width, windows = block.out_width, block.out_height * block.out_width
    line, run = block.width * channels, block.kernel_width * channels
    rows, width, side = _tiles(block)

    def propagate(
        parameters: Any, weights_at: int, counts: Any, gradients: Any, winners: Any, out: Any
    ) -> None:
        filters = aligned_scratch(outputs * patch)
        for user in range(len(counts)):
            dy, won, dx = gradients[user], winners[user], out[user]
            _transpose(parameters[user], weights_at, filters, patch, outputs, side)
            for example in range(counts[user]):
                for at in range(image):
                    dx[uintp(example * image + at)] = 0
                for kernel_row in range(0, kernel_height, rows):
                    for k in range(0, run, width):
                        for position in range(windows * pool * pool):
                            window, place = position // (pool * pool), position % (pool * pool)
                            dy_at = (example * windows + window) * outputs
                            total = zeros(rows, width)
                            for chunk in range(0, outputs, 64):
                                others = differing_bytes(won, dy_at + chunk, place)
                                live = _lowest(~others, outputs - chunk)
                                while live:
                                    owner = chunk + np.intp(trailing_zeros(live))
                                    live &= live - uintp(1)
                                    w_at = owner * patch + kernel_row * run + k
                                    taps = load(filters, w_at, run, rows, width)
                                    total = add_scaled(total, dy[uintp(dy_at + owner)], taps)
                            top = window // out_width * pool + place // pool + kernel_row
                            left = window % out_width * pool + place % pool
                            dx_at = example * image + top * line + left * channels + k
                            so_far = load(dx, dx_at, line, rows, width)
                            store(dx, dx_at, line, add_scaled(so_far, 1, total))

    return specialized(propagate)


@cache
def weight_step_kernel(block: Block) -> Kernel:
    """Add to each filter the patches at which it won, times their gradients."""
    channels, outputs, pool, has_bias = block.channels, block.outputs, block.pool, block.bias
    kernel_height, patch, image = block.kernel_height, block.patch_size, block.input_size
    out_width, windows = block.out_width, block.out_height * block.out_width
    line, run = block.width * channels, block.kernel_width * channels
    rows, width, side = _tiles(block)
    at_once = max(1, INPUTS_AT_ONCE // image)

    def step(
        inputs: Any, parameters: Any, weights_at: int, biases_at: int,
        counts: Any, gradients: Any, winners: Any,
    ) -> None:  # fmt: skip
        corners = np.empty(at_once * windows, np.int32)
        for window in range(at_once * windows):
            top, left = window % windows // out_width, window % out_width
            corners[window] = window // windows * image + (top * line + left * channels) * pool
        shifts = np.empty(pool * pool, np.int32)
        for place in range(pool * pool):
            shifts[place] = place // pool * line + place % pool * channels
        starts = np.empty((outputs, at_once * windows), np.int32)
        values = np.empty((outputs, at_once * windows), np.float32)
        found = np.empty(outputs, np.intp)
        changes, as_stored = aligned_scratch(outputs * patch), aligned_scratch(outputs * patch)

        for user in range(len(counts)):
            x, w, count = inputs[user], parameters[user], counts[user]
            dy, won = gradients[user], winners[user]
            for at in range(outputs * patch):
                changes[at] = 0
            for first in range(0, count, at_once):
                begin = first * windows * outputs
                length = min(at_once, count - first) * windows * outputs
                _list_winners(
                    dy, won, begin, length, corners, shifts, starts, values, found, outputs
                )
                for kernel_row in range(0, kernel_height, rows):
                    for k in range(0, run, width):
                        origin = first * image + kernel_row * line + k
                        for output in range(outputs):
                            w_at = output * patch + kernel_row * run + k
                            change = load(changes, w_at, run, rows, width)
                            for index in range(found[output]):
                                seen = load(x, origin + starts[output, index], line, rows, width)
                                change = add_scaled(change, values[output, index], seen)
                            store(changes, w_at, run, change)
            _transpose(changes, 0, as_stored, outputs, patch, side)
            for at in range(outputs * patch):
                w[uintp(weights_at + at)] += as_stored[at]
            if has_bias:
                step_biases(w, biases_at, dy, won, count * windows, outputs)

    return specialized(step)


@njit(inline="always")
def _lowest(bits: Any, count: int) -> Any:
    return bits & ~uintp(0) >> uintp(max(0, 64 - count))


@njit(inline="always")
def _list_winners(
    dy: Any, won: Any, begin: int, length: int, corners: Any, shifts: Any,
    starts: Any, values: Any, found: Any, outputs: int,
) -> None:  # fmt: skip
    """List, for each output, where its winning patches start and what gradient they get."""
    for output in range(outputs):
        found[output] = 0
    for chunk in range(0, length, 64):
        live = _lowest(differing_bytes(won, begin + chunk, NO_WINNER), length - chunk)
        while live:
            local = uintp(chunk) + trailing_zeros(live)
            live &= live - uintp(1)
            at, owner = uintp(begin) + local, local % uintp(outputs)
            slot = uintp(found[owner])
            starts[owner, slot] = corners[local // uintp(outputs)] + shifts[won[at]]
            values[owner, slot] = dy[at]
            found[owner] += 1


@njit(inline="always")
def _transpose(source: Any, start: int, target: Any, height: int, width: int, side: int) -> None:
    for next_row in range(0, height, side):
        for next_column in range(0, width, side):
            row, column = min(next_row, height - side), min(next_column, width - side)
            square = load(source, start + row * width + column, width, side, side)
            store(target, column * height + row, height, transposed(square))


def _tiles(block: Block) -> tuple[int, int, int]:
    """Return the largest tile that divides a filter, and the side of a tile to transpose."""
    run = block.kernel_width * block.channels
    shapes = [
        (rows, width)
        for rows in range(1, block.kernel_height + 1)
        for width in range(1, run + 1)
        if block.kernel_height % rows == run % width == 0
        and rows * len(vector_lengths(width)) <= REGISTERS - 4
    ]
    rows, width = max(shapes, key=lambda s: (s[1] / len(vector_lengths(s[1])), s[0] * s[1]))
    return rows, width, vector_lengths(min(block.patch_size, block.outputs))[0]
