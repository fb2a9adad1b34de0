"""Kernels of the backward pass. Each also takes the SGD step on its block's parameters.

Gradients carry the learning rate and the minus sign from the loss onwards, so a step is a sum.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import njit, uintp
from numba.cpython.unsafe.numbers import trailing_zeros

from fedrobust.training.blocks import NO_WINNER, Block
from fedrobust.training.cpu.machine import (
    LANES,
    REGISTERS,
    Kernel,
    product_tile,
    specialized,
    vector_lengths,
)
from fedrobust.training.cpu.tiles import (
    add_outer,
    add_scaled,
    aligned_scratch,
    differing_bytes,
    load,
    store,
    transposed,
    zeros,
)

FIRST_LEVEL_CACHE_FLOATS = 10_000


@cache
def loss_kernel(classes: int, outputs: int) -> Kernel:
    """Write each example's rate times the negative gradient of its cross-entropy."""

    def descend(logits: Any, labels: Any, rows: Any, rates: Any, counts: Any, out: Any) -> None:
        for user in range(len(counts)):
            for example in range(counts[user]):
                z = logits[user, example * outputs : example * outputs + classes]
                gradient = out[user, example * outputs : example * outputs + classes]
                largest, total = z[0], np.float32(0)
                for index in range(classes):
                    largest = max(largest, z[index])
                for index in range(classes):
                    # Smaller shares would add nothing, and lead to slow subnormal numbers.
                    gap = z[index] - largest
                    gradient[index] = np.float32(0) if gap < -40 else np.exp(gap)
                    total += gradient[index]
                for index in range(classes):
                    gradient[index] *= -rates[user, example] / total
                gradient[labels[rows[user, example]]] += rates[user, example]

    return specialized(descend)


@cache
def linear_kernel(block: Block, batch_size: int, propagate: bool) -> Kernel:
    """Step a linear block, and if `propagate`, first write the gradient of its inputs."""
    features, outputs, has_bias = block.channels, block.outputs, block.bias
    rows, width = product_tile(features, outputs, exact=True)
    # The inputs' gradient is built transposed, with examples in the lanes, so that the weights
    # can be read as they are stored.
    lanes = -(-batch_size // LANES) * LANES
    back_rows, back_width = product_tile(features, lanes, exact=False)

    def backward(
        inputs: Any, parameters: Any, weights_at: int, biases_at: int,
        counts: Any, gradients: Any, winners: Any, input_gradients: Any,
    ) -> None:  # fmt: skip
        by_output = np.zeros((outputs, lanes), np.float32)
        corner = np.empty((back_rows, back_width), np.float32)
        for user in range(len(counts)):
            x, w, dx, count = inputs[user], parameters[user], input_gradients[user], counts[user]
            dy, won = gradients[user], winners[user]
            for at in range(count * outputs):
                dy[uintp(at)] = np.float32(0) if won[uintp(at)] == NO_WINNER else dy[uintp(at)]
            if propagate:
                for example in range(count):
                    for output in range(outputs):
                        by_output[output, example] = dy[uintp(example * outputs + output)]
                for next_feature in range(0, features, back_rows):
                    feature = min(next_feature, features - back_rows)
                    for next_example in range(0, count, back_width):
                        first = min(next_example, lanes - back_width)
                        back = zeros(back_rows, back_width)
                        for output in range(outputs):
                            column = load(by_output, output * lanes + first, 0, 1, back_width)
                            w_at = weights_at + feature * outputs + output
                            back = add_outer(w, w_at, outputs, column, back, False)
                        store(corner, 0, back_width, back)
                        for example in range(min(back_width, count - first)):
                            dx_at = (first + example) * features + feature
                            for row in range(back_rows):
                                dx[uintp(dx_at + row)] = corner[row, example]
            for feature in range(0, features, rows):
                for output in range(0, outputs, width):
                    change = zeros(rows, width)
                    for example in range(count):
                        errors = load(dy, example * outputs + output, 0, 1, width)
                        change = add_outer(
                            x, example * features + feature, 1, errors, change, False
                        )
                    w_at = weights_at + feature * outputs + output
                    store(
                        w, w_at, outputs, add_scaled(load(w, w_at, outputs, rows, width), 1, change)
                    )
            if has_bias:
                _step_biases(w, biases_at, dy, won, count, outputs)

    return specialized(backward)


@cache
def convolution_kernel(block: Block, propagate: bool) -> Kernel:
    """Step a convolution, and if `propagate`, write the gradient of its inputs.

    Only pooling winners that passed the ReLU have a gradient: with 2x2 pooling, well under a
    quarter of the outputs. Visiting just those saves most of a dense backward pass.
    """
    channels, outputs, pool, has_bias = block.channels, block.outputs, block.pool, block.bias
    kernel_height, patch, image = block.kernel_height, block.patch_size, block.input_size
    out_width, windows = block.out_width, block.out_height * block.out_width
    line, run = block.width * channels, block.kernel_width * channels
    rows, width = _patch_tile(kernel_height, run, (REGISTERS - 4) // (1 + propagate))
    at_once = max(1, FIRST_LEVEL_CACHE_FLOATS // image)
    side = vector_lengths(min(patch, outputs))[0]

    def backward(
        inputs: Any, parameters: Any, weights_at: int, biases_at: int,
        counts: Any, gradients: Any, winners: Any, input_gradients: Any,
    ) -> None:  # fmt: skip
        corners = np.empty(at_once * windows, np.int32)
        for window in range(at_once * windows):
            top, left = window % windows // out_width, window % out_width
            corners[window] = window // windows * image + (top * line + left * channels) * pool
        shifts = np.empty(NO_WINNER + 1, np.int32)
        for place in range(NO_WINNER + 1):
            shifts[place] = place // pool * line + place % pool * channels
        starts = np.empty((outputs, at_once * windows), np.int32)
        values = np.empty((outputs, at_once * windows), np.float32)
        found = np.empty(outputs, np.intp)
        # Both hold one filter a row, where the weights hold one a column.
        filters, changes = aligned_scratch(outputs * patch), aligned_scratch(outputs * patch)

        for user in range(len(counts)):
            x, w, dx, count = inputs[user], parameters[user], input_gradients[user], counts[user]
            dy, won = gradients[user], winners[user]
            for at in range(outputs * patch):
                changes[at] = 0
            if propagate:
                _transpose(w, weights_at, filters, patch, outputs, side)
            for first in range(0, count, at_once):
                examples = min(at_once, count - first)
                begin, length = first * windows * outputs, examples * windows * outputs
                _list_winners(
                    dy, won, begin, length, corners, shifts, starts, values, found, outputs
                )
                if propagate:
                    for at in range(examples * image):
                        dx[uintp(first * image + at)] = 0
                for kernel_row in range(0, kernel_height, rows):
                    for k in range(0, run, width):
                        origin = first * image + kernel_row * line + k
                        for output in range(outputs):
                            w_at = output * patch + kernel_row * run + k
                            taps = load(filters, w_at, run, rows, width)
                            change = load(changes, w_at, run, rows, width)
                            for index in range(found[output]):
                                x_at, value = origin + starts[output, index], values[output, index]
                                change = add_scaled(change, value, load(x, x_at, line, rows, width))
                                if propagate:
                                    so_far = load(dx, x_at, line, rows, width)
                                    store(dx, x_at, line, add_scaled(so_far, value, taps))
                            store(changes, w_at, run, change)
            _transpose(changes, 0, filters, outputs, patch, side)
            for at in range(outputs * patch):
                w[uintp(weights_at + at)] += filters[at]
            if has_bias:
                _step_biases(w, biases_at, dy, won, count * windows, outputs)

    return specialized(backward)


@njit(inline="always")
def _list_winners(
    dy: Any, won: Any, begin: int, length: int, corners: Any, shifts: Any,
    starts: Any, values: Any, found: Any, outputs: int,
) -> None:  # fmt: skip
    """List, for each output, where its winning patches start and what gradient they get."""
    for output in range(outputs):
        found[output] = 0
    for chunk in range(0, length, 64):
        live = differing_bytes(won, begin + chunk, NO_WINNER)
        live &= ~uintp(0) >> uintp(max(0, chunk + 64 - length))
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


@njit(inline="always")
def _step_biases(w: Any, biases_at: int, dy: Any, won: Any, positions: int, outputs: int) -> None:
    total = np.empty(outputs, np.float32)
    for output in range(outputs):
        total[output] = 0
    for position in range(positions):
        for output in range(outputs):
            at = uintp(position * outputs + output)
            gradient = dy[at]
            total[output] += np.float32(0) if won[at] == NO_WINNER else gradient
    for output in range(outputs):
        w[uintp(biases_at + output)] += total[output]


def _patch_tile(kernel_height: int, run: int, registers: int) -> tuple[int, int]:
    """Return the largest tile that fits the registers and divides a filter evenly."""
    shapes = [
        (rows, width)
        for rows in range(1, kernel_height + 1)
        for width in range(1, run + 1)
        if kernel_height % rows == run % width == 0
        and rows * len(vector_lengths(width)) <= registers
    ]
    return max(shapes, key=lambda s: (s[1] / len(vector_lengths(s[1])), s[0] * s[1]))
