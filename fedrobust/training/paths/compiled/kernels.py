"""Triton kernels for a convolution with weights per user, and for its two gradients.

Images are (users, B, H, W, I), weights (users, KH, KW, I, O) and outputs (users, B, OH, OW, O),
with strides SH, SW and zero padding PH, PW. The grid's last axis is the user, and names that start
with T are tile sizes. No kernel uses atomics, so a step repeats bit for bit.
"""
# ruff: noqa: E741
# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from fedrobust.training.paths.fused.gpu.kernels import load_patches


@triton.jit
def convolve(
    images: tl.tensor, weights: tl.tensor, outputs: tl.tensor,
    B: tl.constexpr, H: tl.constexpr, W: tl.constexpr, I: tl.constexpr,
    OH: tl.constexpr, OW: tl.constexpr, O: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SH: tl.constexpr, SW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    TM: tl.constexpr, TK: tl.constexpr, TN: tl.constexpr,
) -> None:  # fmt: skip
    user = tl.program_id(2).to(tl.int64)
    M: tl.constexpr = B * OH * OW
    K: tl.constexpr = KH * KW * I
    m, o = tl.program_id(0) * TM + tl.arange(0, TM), tl.program_id(1) * TN + tl.arange(0, TN)
    # Spare rows of the tile repeat a real place, so that loads need no mask for them.
    place = tl.minimum(m, M - 1)
    example, top, left = place // (OH * OW), place // OW % OH * SH, place % OW * SW
    inputs, filters = images + user * (B * H * W * I), weights + user * (K * O)
    sums = tl.zeros((TM, TN), tl.float32)
    for step in range((K + TK - 1) // TK):
        k = step * TK + tl.arange(0, TK)
        patches = load_patches(inputs, example, top, left, k, H, W, I, KH, KW, PH, PW)
        taps = tl.load(
            filters + k[:, None] * O + o[None, :], (k < K)[:, None] & (o < O)[None, :], 0.0
        )
        sums = tl.dot(patches, taps, sums, input_precision="ieee")
    at, mask = m[:, None] * O + o[None, :], (m < M)[:, None] & (o < O)[None, :]
    tl.store(outputs + user * (M * O) + at, sums.to(outputs.dtype.element_ty), mask)


@triton.jit
def image_gradient(
    gradients: tl.tensor, weights: tl.tensor, outputs: tl.tensor,
    B: tl.constexpr, H: tl.constexpr, W: tl.constexpr, I: tl.constexpr,
    OH: tl.constexpr, OW: tl.constexpr, O: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SH: tl.constexpr, SW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    TM: tl.constexpr, TK: tl.constexpr, TN: tl.constexpr,
) -> None:  # fmt: skip
    """Each pixel gathers from the outputs that it fed, so no two programs write to one place."""
    user = tl.program_id(2).to(tl.int64)
    M: tl.constexpr = B * H * W
    K: tl.constexpr = KH * KW * O
    m, i = tl.program_id(0) * TM + tl.arange(0, TM), tl.program_id(1) * TN + tl.arange(0, TN)
    errors, filters = gradients + user * (B * OH * OW * O), weights + user * (K * I)
    sums = tl.zeros((TM, TN), tl.float32)
    for step in range((K + TK - 1) // TK):
        k = step * TK + tl.arange(0, TK)
        tap, o = k // O, k % O
        y = (m // W % H + PH)[:, None] - (tap // KW)[None, :]
        x = (m % W + PW)[:, None] - (tap % KW)[None, :]
        fed = (m < M)[:, None] & (k < K)[None, :]
        fed = fed & (y >= 0) & (y < OH * SH) & (x >= 0) & (x < OW * SW)
        if SH * SW > 1:
            fed = fed & (y % SH == 0) & (x % SW == 0)
            y, x = y // SH, x // SW
        place = ((m // (H * W))[:, None] * OH + y) * OW + x
        error = tl.load(errors + place * O + o[None, :], fed, 0.0)
        tap_at = (tap * (I * O) + o)[:, None] + i[None, :] * O
        taps = tl.load(filters + tap_at, (k < K)[:, None] & (i < I)[None, :], 0.0)
        sums = tl.dot(error, taps, sums, input_precision="ieee")
    at, mask = m[:, None] * I + i[None, :], (m < M)[:, None] & (i < I)[None, :]
    tl.store(outputs + user * (M * I) + at, sums.to(outputs.dtype.element_ty), mask)


@triton.jit
def weight_gradient(
    images: tl.tensor, gradients: tl.tensor, partials: tl.tensor,
    B: tl.constexpr, H: tl.constexpr, W: tl.constexpr, I: tl.constexpr,
    OH: tl.constexpr, OW: tl.constexpr, O: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SH: tl.constexpr, SW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    TM: tl.constexpr, TK: tl.constexpr, TN: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one partial sum for each split of the outputs' places."""
    user, split = tl.program_id(2).to(tl.int64), tl.program_id(1)
    M: tl.constexpr = B * OH * OW
    K: tl.constexpr = KH * KW * I
    O_TILES: tl.constexpr = (O + TN - 1) // TN
    STEPS: tl.constexpr = (M + TM * SPLITS - 1) // (TM * SPLITS)
    k = tl.program_id(0) // O_TILES * TK + tl.arange(0, TK)
    o = tl.program_id(0) % O_TILES * TN + tl.arange(0, TN)
    inputs, errors = images + user * (B * H * W * I), gradients + user * (M * O)
    sums = tl.zeros((TK, TN), tl.float32)
    for step in range(STEPS):
        m = (split * STEPS + step) * TM + tl.arange(0, TM)
        error = tl.load(
            errors + m[:, None] * O + o[None, :], (m < M)[:, None] & (o < O)[None, :], 0.0
        )
        place = tl.minimum(m, M - 1)
        example, top, left = place // (OH * OW), place // OW % OH * SH, place % OW * SW
        patches = load_patches(inputs, example, top, left, k, H, W, I, KH, KW, PH, PW)
        sums = tl.dot(tl.trans(patches), error, sums, input_precision="ieee")
    at, mask = k[:, None] * O + o[None, :], (k < K)[:, None] & (o < O)[None, :]
    tl.store(partials + (user * SPLITS + split) * (K * O) + at, sums, mask)
