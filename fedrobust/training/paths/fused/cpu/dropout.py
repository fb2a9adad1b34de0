"""Draws and applies the masks that `masks.py` describes."""

from functools import cache
from typing import Any

import numpy as np
from numba import njit, uint32, uintp

from fedrobust.training.paths.fused.blocks import NO_WINNER
from fedrobust.training.paths.fused.cpu.machine import Kernel, specialized
from fedrobust.training.paths.fused.masks import FIRST_MULTIPLIER, SECOND_MULTIPLIER, Mask


@cache
def dropout_kernel(mask: Mask, size: int, mark: bool) -> Kernel:
    """Multiply examples of `size` activations, or their gradients, by the mask.

    With `mark`, what is dropped stops being a winner, so that the backward pass skips it.
    """
    units, salt, threshold, gain = mask.units, mask.salt, mask.threshold, mask.gain

    def drop(keys: Any, counts: Any, values: Any, winners: Any) -> None:
        for user in range(len(counts)):
            x, won, seed = values[user], winners[user], _mix(uint32(keys[user] + salt))
            for example in range(counts[user]):
                for start in range(example * size, (example + 1) * size, units):
                    for unit in range(units):
                        at, place = uintp(start + unit), uint32(example * units + unit)
                        kept = _mix(uint32(_mix(place) ^ seed)) >= uint32(threshold)
                        x[at] *= np.float32(gain) if kept else np.float32(0)
                        if mark:
                            winner = won[at]
                            won[at] = winner if kept else np.uint8(NO_WINNER)

    return specialized(drop)


@njit(inline="always")
def _mix(bits: Any) -> Any:
    # Numba widens every result to 64 bits, which would halve the vectors.
    first = uint32(uint32(bits ^ bits >> uint32(16)) * uint32(FIRST_MULTIPLIER))
    second = uint32(uint32(first ^ first >> uint32(13)) * uint32(SECOND_MULTIPLIER))
    return uint32(second ^ second >> uint32(16))
