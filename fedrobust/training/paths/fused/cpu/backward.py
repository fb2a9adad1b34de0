"""The backward pass of the loss and of linear layers, with the SGD step.

Gradients carry the learning rate and the minus sign from the loss onwards, so a step is a sum.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import njit, uintp

from fedrobust.training.paths.fused.blocks import NO_WINNER, Block
from fedrobust.training.paths.fused.cpu.machine import (
    LANES,
    Kernel,
    product_tile,
    specialized,
)
from fedrobust.training.paths.fused.cpu.tiles import (
    add_outer,
    add_scaled,
    load,
    store,
    zeros,
)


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
    lanes = (batch_size + LANES - 1) // LANES * LANES
    back_rows, back_width = product_tile(features, lanes, exact=False)

    def backward(
        inputs: Any, parameters: Any, weights_at: int, biases_at: int,
        counts: Any, gradients: Any, winners: Any, input_gradients: Any,
    ) -> None:  # fmt: skip
        by_output = np.zeros((outputs, lanes), np.float32)
        seen = np.empty(batch_size * rows, np.float32)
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
                # Examples are often a multiple of 4 KB apart, and would evict each other.
                for example in range(count):
                    run = load(x, example * features + feature, 0, 1, rows)
                    store(seen, example * rows, 0, run)
                for output in range(0, outputs, width):
                    change = zeros(rows, width)
                    for example in range(count):
                        errors = load(dy, example * outputs + output, 0, 1, width)
                        change = add_outer(seen, example * rows, 1, errors, change, False)
                    w_at = weights_at + feature * outputs + output
                    store(
                        w, w_at, outputs, add_scaled(load(w, w_at, outputs, rows, width), 1, change)
                    )
            if has_bias:
                step_biases(w, biases_at, dy, won, count, outputs)

    return specialized(backward)


@njit(inline="always")
def step_biases(w: Any, biases_at: int, dy: Any, won: Any, positions: int, outputs: int) -> None:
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
