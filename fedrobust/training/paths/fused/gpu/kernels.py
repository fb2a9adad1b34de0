"""Triton kernels for one SGD step of many users, each with weights of their own.

The grid's last axis is the user, and a user whose first example has a rate of zero is skipped.
Convolutions are matrix products over patches gathered on the fly. Gradients carry the learning
rate and the minus sign from the loss onwards, so a step is a sum. No kernel uses atomics, so a
step repeats bit for bit.

Sizes: B examples; images of H x W x I; O outputs; a KH x KW kernel with padding PH, PW; P x P
pooling down to OH x OW. ROW is the length of a user's parameters, in which a block's biases are
one more row under its (KH * KW * I, O) weights. Names that start with T are tile sizes.
"""

from typing import Any

import triton
import triton.language as tl

from fedrobust.training.paths.fused import blocks

NO_WINNER = tl.constexpr(blocks.NO_WINNER)


@triton.jit
def load_patches(
    images: tl.tensor, example: tl.tensor, top: tl.tensor, left: tl.tensor, k: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, I: tl.constexpr,
    KH: tl.constexpr, KW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
) -> Any:  # fmt: skip
    """Load entries `k` of the patches whose convolution outputs are at (example, top, left)."""
    down, along = k // (KW * I), k % (KW * I)
    corners = ((example * H + top - PH) * W + left - PW) * I
    inside = (k < KH * KW * I)[None, :]
    if PH + PW > 0:
        # From the tap, so that Triton sees one mask for all its channels, and loads them together.
        tap = k // I
        y = (top - PH)[:, None] + (tap // KW)[None, :]
        x = (left - PW)[:, None] + (tap % KW)[None, :]
        inside = inside & (y >= 0) & (y < H) & (x >= 0) & (x < W)
    return tl.load(images + corners[:, None] + (down * (W * I) + along)[None, :], inside, 0.0)


@triton.jit
def _add_to_weights(
    weights: tl.tensor, operands: tl.tensor, at: tl.tensor, change: tl.tensor, mask: tl.tensor
) -> None:
    updated = tl.load(weights + at, mask) + change
    tl.store(weights + at, updated, mask)
    if operands.dtype != weights.dtype:
        tl.store(operands + at, updated.to(operands.dtype.element_ty), mask)


@triton.jit
def forward(
    rates: tl.tensor, inputs: tl.tensor, weights: tl.tensor, operands: tl.tensor,
    outputs: tl.tensor, winners: tl.tensor,
    B: tl.constexpr, ROW: tl.constexpr, H: tl.constexpr, W: tl.constexpr, I: tl.constexpr,
    O: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    P: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr, RELU: tl.constexpr,
    TRAINING: tl.constexpr, TWINDOWS: tl.constexpr, TPLACES: tl.constexpr,
    TK: tl.constexpr, TO: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve, pool, add the bias and apply the ReLU, noting which input won each window."""
    user = tl.program_id(2).to(tl.int64)
    if tl.load(rates + user * B) == 0:
        return
    K: tl.constexpr = KH * KW * I
    # Spare rows of the tile repeat a real window or place, so that loads need no mask for them.
    row = tl.arange(0, TWINDOWS * TPLACES)
    window = tl.minimum(tl.program_id(0) * TWINDOWS + row // TPLACES, B * OH * OW - 1)
    place = tl.minimum(row % TPLACES, P * P - 1)
    top, left = window // OW % OH * P + place // P, window % OW * P + place % P
    o = tl.program_id(1) * TO + tl.arange(0, TO)
    images, filters = inputs + user * (B * H * W * I), operands + user * ROW
    sums = tl.zeros((TWINDOWS * TPLACES, TO), tl.float32)
    for step in range((K + TK - 1) // TK):
        k = step * TK + tl.arange(0, TK)
        patches = load_patches(images, window // (OH * OW), top, left, k, H, W, I, KH, KW, PH, PW)
        taps = tl.load(
            filters + k[:, None] * O + o[None, :], (k < K)[:, None] & (o < O)[None, :], 0.0
        )
        sums = tl.dot(patches, taps, sums, input_precision="ieee")

    if P > 1:
        candidates = tl.reshape(sums, (TWINDOWS, TPLACES, TO))
        best = tl.max(candidates, 1)
        places = tl.arange(0, TPLACES)[None, :, None]
        winner = tl.min(tl.where(candidates == best[:, None, :], places, P * P - 1), 1)
    else:
        best = sums
        winner = tl.zeros((TWINDOWS, TO), tl.int32)
    best += tl.load(weights + user * ROW + K * O + o, o < O, 0.0)[None, :]
    if RELU:
        winner = tl.where(best <= 0, NO_WINNER, winner)
        best = tl.where(best <= 0, 0.0, best)
    written = tl.program_id(0) * TWINDOWS + tl.arange(0, TWINDOWS)
    at = user * (B * OH * OW * O) + written[:, None] * O + o[None, :]
    mask = (written < B * OH * OW)[:, None] & (o < O)[None, :]
    tl.store(outputs + at, best.to(outputs.dtype.element_ty), mask)
    if TRAINING:
        tl.store(winners + at, winner.to(tl.int8), mask)


@triton.jit
def loss_gradient(
    rates: tl.tensor, rows: tl.tensor, labels: tl.tensor,
    logits: tl.tensor, winners: tl.tensor, gradients: tl.tensor,
    B: tl.constexpr, O: tl.constexpr, CLASSES: tl.constexpr, TB: tl.constexpr, TO: tl.constexpr,
) -> None:  # fmt: skip
    """Write each example's rate times the negative gradient of its cross-entropy."""
    user = tl.program_id(2).to(tl.int64)
    if tl.load(rates + user * B) == 0:
        return
    in_batch = tl.program_id(0) * TB + tl.arange(0, TB)
    example, o = user * B + tl.minimum(in_batch, B - 1), tl.arange(0, TO)[None, :]
    at = example[:, None] * O + o
    z = tl.load(logits + at, o < CLASSES, float("-inf"))
    odds = tl.exp(z - tl.max(z, 1)[:, None])
    correct = o == tl.load(labels + tl.load(rows + example))[:, None]
    descent = correct.to(tl.float32) - odds / tl.sum(odds, 1)[:, None]
    descent *= tl.load(rates + example)[:, None]
    descent = tl.where(tl.load(winners + at, o < O, 0) == NO_WINNER, 0.0, descent)
    tl.store(
        gradients + at, descent.to(gradients.dtype.element_ty), (in_batch < B)[:, None] & (o < O)
    )


@triton.jit
def input_gradient(
    rates: tl.tensor, gradients: tl.tensor, operands: tl.tensor,
    winners_before: tl.tensor, gradients_before: tl.tensor, dropout_is_on: tl.tensor,
    B: tl.constexpr, ROW: tl.constexpr, H: tl.constexpr, W: tl.constexpr, I: tl.constexpr,
    O: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    P: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr,
    O_BEFORE: tl.constexpr, OW_BEFORE: tl.constexpr, P_BEFORE: tl.constexpr, GAIN: tl.constexpr,
    TM: tl.constexpr, TI: tl.constexpr, TO: tl.constexpr,
) -> None:  # fmt: skip
    """Carry the gradient back through this convolution and the dropout, ReLU and pooling before."""
    user = tl.program_id(2).to(tl.int64)
    if tl.load(rates + user * B) == 0:
        return
    # Examples vary fastest, so a tile spans few image rows and can skip the kernel rows that
    # reach none of them.
    first = tl.program_id(0) * TM
    m = first + tl.arange(0, TM)
    pixel, example, real = m // B, m % B, m < B * H * W
    lowest = tl.maximum(first // (B * W) + PH - OH * P + 1, 0)
    highest = tl.minimum((first + TM - 1) // (B * W) + PH, KH - 1)
    i = tl.program_id(1) * TI + tl.arange(0, TI)
    O_TILES: tl.constexpr = (O + TO - 1) // TO
    errors, filters = gradients + user * (B * OH * P * OW * P * O), operands + user * ROW
    sums = tl.zeros((TM, TI), tl.float32)
    for step in range(lowest * (KW * O_TILES), (highest + 1) * (KW * O_TILES)):
        tap, o = step // O_TILES, step % O_TILES * TO + tl.arange(0, TO)
        y, x = pixel // W + PH - tap // KW, pixel % W + PW - tap % KW
        reached = real & (y >= 0) & (y < OH * P) & (x >= 0) & (x < OW * P)
        at = ((example * (OH * P) + y) * (OW * P) + x)[:, None] * O + o[None, :]
        error = tl.load(errors + at, reached[:, None] & (o < O)[None, :], 0.0)
        tap_at = (tap * I + i)[None, :] * O + o[:, None]
        taps = tl.load(filters + tap_at, (i < I)[None, :] & (o < O)[:, None], 0.0)
        sums = tl.dot(error, taps, sums, input_precision="ieee")

    if GAIN != 1:
        sums *= tl.where(tl.load(dropout_is_on) == 0, 1.0, GAIN)
    mask = real[:, None] & (i < I)[None, :]
    feature = (example * (H * W) + pixel)[:, None] * I + i[None, :]
    winner = tl.load(winners_before + user * (B * H * W * I) + feature, mask, 0)
    window, channel = feature // O_BEFORE, feature % O_BEFORE
    LINE: tl.constexpr = OW_BEFORE * P_BEFORE
    corner = (window // OW_BEFORE * LINE + window % OW_BEFORE) * (P_BEFORE * O_BEFORE) + channel
    target = gradients_before + user * (B * H * W * I * P_BEFORE * P_BEFORE) + corner
    for place in tl.static_range(P_BEFORE * P_BEFORE):
        routed = tl.where(winner == place, sums, 0.0).to(gradients_before.dtype.element_ty)
        tl.store(target + (place // P_BEFORE * LINE + place % P_BEFORE) * O_BEFORE, routed, mask)


@triton.jit
def weight_step(
    rates: tl.tensor, inputs: tl.tensor, gradients: tl.tensor,
    weights: tl.tensor, operands: tl.tensor, partials: tl.tensor,
    B: tl.constexpr, ROW: tl.constexpr, H: tl.constexpr, W: tl.constexpr, I: tl.constexpr,
    O: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    P: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr,
    BIAS: tl.constexpr, BIAS_APART: tl.constexpr, SPLITS: tl.constexpr,
    TM: tl.constexpr, TK: tl.constexpr, TO: tl.constexpr,
) -> None:  # fmt: skip
    """Add the gradient to weights and biases; with several splits, leave it to `finish_step`.

    The bias is the weight of an input that is always 1. With `BIAS_APART` it gets a tile of its
    own, so that the other tiles' patches can go straight from memory to the tensor cores.
    """
    user = tl.program_id(2).to(tl.int64)
    if tl.load(rates + user * B) == 0:
        return
    K: tl.constexpr = KH * KW * I
    M: tl.constexpr = B * OH * P * OW * P
    O_TILES: tl.constexpr = (O + TO - 1) // TO
    STEPS: tl.constexpr = (M + TM * SPLITS - 1) // (TM * SPLITS)
    k_first, split = tl.program_id(0) // O_TILES * TK, tl.program_id(1)
    k, o = k_first + tl.arange(0, TK), tl.program_id(0) % O_TILES * TO + tl.arange(0, TO)
    images, errors = inputs + user * (B * H * W * I), gradients + user * (M * O)
    change = tl.zeros((TK, TO), tl.float32)
    if BIAS_APART and k_first >= K:
        for step in range(STEPS):
            m = (split * STEPS + step) * TM + tl.arange(0, TM)
            error = tl.load(
                errors + m[:, None] * O + o[None, :], (m < M)[:, None] & (o < O)[None, :], 0.0
            )
            change += tl.sum(error.to(tl.float32), 0)[None, :]
        k = K + tl.arange(0, TK)
        kept = k == K
    else:
        for step in range(STEPS):
            m = (split * STEPS + step) * TM + tl.arange(0, TM)
            error = tl.load(
                errors + m[:, None] * O + o[None, :], (m < M)[:, None] & (o < O)[None, :], 0.0
            )
            place = tl.minimum(m, M - 1)
            example, top, left = place // (M // B), place // (OW * P) % (OH * P), place % (OW * P)
            patches = load_patches(images, example, top, left, k, H, W, I, KH, KW, PH, PW)
            if BIAS and not BIAS_APART:
                patches = tl.where((k == K)[None, :], 1.0, patches).to(error.dtype)
            change = tl.dot(tl.trans(patches), error, change, input_precision="ieee")
        kept = k < K + BIAS - BIAS_APART

    at, mask = k[:, None] * O + o[None, :], kept[:, None] & (o < O)[None, :]
    if SPLITS == 1:
        _add_to_weights(weights + user * ROW, operands + user * ROW, at, change, mask)
    else:
        tl.store(partials + (user * SPLITS + split) * ((K + BIAS) * O) + at, change, mask)


@triton.jit
def finish_step(
    rates: tl.tensor, partials: tl.tensor, weights: tl.tensor, operands: tl.tensor,
    B: tl.constexpr, ROW: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the splits of `weight_step`, in a fixed order."""
    user = tl.program_id(2).to(tl.int64)
    if tl.load(rates + user * B) == 0:
        return
    at = tl.program_id(0) * T + tl.arange(0, T)
    change = tl.zeros((T,), tl.float32)
    for split in tl.static_range(SPLITS):
        change += tl.load(partials + (user * SPLITS + split) * SIZE + at, at < SIZE, 0.0)
    _add_to_weights(weights + user * ROW, operands + user * ROW, at, change, at < SIZE)
