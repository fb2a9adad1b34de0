"""Triton kernels that prepare a block's inputs. The conventions are those of `kernels.py`."""

from typing import Any

import triton
import triton.language as tl

from fedrobust.training.paths.fused import masks
from fedrobust.training.paths.fused.gpu.kernels import NO_WINNER

FIRST_MULTIPLIER = tl.constexpr(masks.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(masks.SECOND_MULTIPLIER)


@triton.jit
def gather(
    given_rows: tl.tensor, given_rates: tl.tensor, rows: tl.tensor, rates: tl.tensor,
    features: tl.tensor, factor: tl.tensor, offset: tl.tensor, images: tl.tensor,
    B: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr,
    HAS_GAPS: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """Copy a step's rows and rates, and fetch and scale its examples, with channels last."""
    user = tl.program_id(2).to(tl.int64)
    index = tl.program_id(0) * T + tl.arange(0, T)
    if tl.program_id(0) * T < B:
        slot, in_batch = user * B + index, index < B
        tl.store(rows + slot, tl.load(given_rows + slot, in_batch), in_batch)
        tl.store(rates + slot, tl.load(given_rates + slot, in_batch), in_batch)
    if tl.load(given_rates + user * B) == 0:
        return
    real = index < B * SIZE
    row = tl.load(given_rows + user * B + index // SIZE, real, 0)
    feature = index % CHANNELS * (SIZE // CHANNELS) + index % SIZE // CHANNELS
    raw = tl.load(features + row * SIZE + feature).to(tl.float32)
    scaled = raw * tl.load(factor + feature) + tl.load(offset + feature)
    if HAS_GAPS:
        scaled = tl.where(scaled == scaled, scaled, 0.0)
    tl.store(images + user * (B * SIZE) + index, scaled.to(images.dtype.element_ty), real)


@triton.jit
def _mix(bits: tl.tensor) -> Any:
    bits = (bits ^ (bits >> 16)) * tl.full((), FIRST_MULTIPLIER, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), SECOND_MULTIPLIER, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def dropout(
    rates: tl.tensor, is_on: tl.tensor, keys: tl.tensor, values: tl.tensor, winners: tl.tensor,
    B: tl.constexpr, SIZE: tl.constexpr, UNITS: tl.constexpr, SALT: tl.constexpr,
    THRESHOLD: tl.constexpr, GAIN: tl.constexpr, MARK: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply examples of `SIZE` activations by the mask that `masks.py` describes.

    With `MARK`, what is dropped stops being a winner, so that it gets no gradient.
    """
    user = tl.program_id(2).to(tl.int64)
    if (tl.load(rates + user * B) == 0) | (tl.load(is_on) == 0):
        return
    index = tl.program_id(0) * T + tl.arange(0, T)
    at, real = user * (B * SIZE) + index, index < B * SIZE
    place = (index // SIZE * UNITS + index % UNITS).to(tl.uint32)
    seed = _mix(tl.load(keys + user).to(tl.uint32) + SALT)
    kept = _mix(_mix(place) ^ seed) >= tl.full((), THRESHOLD, tl.uint32)
    masked = tl.load(values + at, real, 0.0).to(tl.float32) * tl.where(kept, GAIN, 0.0)
    tl.store(values + at, masked.to(values.dtype.element_ty), real)
    if MARK:
        winner = tl.where(kept, tl.load(winners + at, real, 0), NO_WINNER)
        tl.store(winners + at, winner.to(tl.int8), real)
