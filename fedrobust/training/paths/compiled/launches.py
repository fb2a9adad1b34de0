"""The tiles of the convolution's kernels, and the tensor that each launch fills."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from fedrobust.training.paths.compiled import kernels
from fedrobust.training.paths.fused.gpu.launches import Launch
from fedrobust.training.paths.fused.gpu.tiles import tile

# A small filter over a large image is one tile with a long sum. Splitting it fills the card.
PLACES_PER_SPLIT = 512
PROGRAMS_PER_USER = 24

Pair = Sequence[int]


def convolve(images: Tensor, weights: Tensor, stride: Pair, padding: Pair) -> Launch:
    sizes = _sizes(images.shape, weights.shape, stride, padding)
    outputs = images.new_empty(len(images), *(sizes[name] for name in ("B", "OH", "OW", "O")))
    return _over_places(kernels.convolve, images, weights, outputs, sizes)


def image_gradient(
    gradients: Tensor, weights: Tensor, shape: Sequence[int], stride: Pair, padding: Pair
) -> Launch:
    sizes = _sizes(shape, weights.shape, stride, padding)
    outputs = gradients.new_empty(shape)
    return _over_places(kernels.image_gradient, gradients, weights, outputs, sizes)


def weight_gradient(
    images: Tensor, gradients: Tensor, shape: Sequence[int], stride: Pair, padding: Pair
) -> Launch:
    sizes = _sizes(images.shape, shape, stride, padding)
    places, taps = gradients.shape[1:4].numel(), sizes["KH"] * sizes["KW"] * sizes["I"]
    tiles = {
        "TM": tile(places, 128 // images.element_size()),
        "TK": tile(taps, 128 if sizes["I"] >= 64 else 64),
        "TN": tile(sizes["O"], 128),
    }
    programs = cdiv(taps, tiles["TK"]) * cdiv(sizes["O"], tiles["TN"])
    splits = max(1, min(places // PLACES_PER_SPLIT, PROGRAMS_PER_USER // programs))
    partials = images.new_empty(len(images), splits, *shape[1:], dtype=torch.float32)
    return Launch(
        kernels.weight_gradient,
        (programs, splits),
        (images.contiguous(), gradients.contiguous(), partials),
        sizes | tiles | {"SPLITS": splits},
        _options(tiles),
    )


def _over_places(
    kernel: Any, source: Tensor, weights: Tensor, outputs: Tensor, sizes: dict[str, int]
) -> Launch:
    """For a kernel whose tiles are places of `outputs` by its channels."""
    places, channels = outputs.shape[1:4].numel(), outputs.shape[4]
    # Float32 tiles are half as deep, to fit the same shared memory.
    depth = (64 if source.shape[4] < 64 else 128) // source.element_size()
    tiles = {"TM": tile(places, 128), "TK": depth, "TN": tile(channels, 128)}
    return Launch(
        kernel,
        (cdiv(places, tiles["TM"]), cdiv(channels, tiles["TN"])),
        (source.contiguous(), weights.contiguous(), outputs),
        sizes | tiles,
        _options(tiles),
    )


def _options(tiles: dict[str, int]) -> dict[str, int]:
    return {"num_warps": 8 if tiles["TN"] == 128 else 4}


def _sizes(
    images: Sequence[int], weights: Sequence[int], stride: Pair, padding: Pair
) -> dict[str, int]:
    names = "B", "H", "W", "I", "KH", "KW", "O", "SH", "SW", "PH", "PW"
    values = *images[1:], *weights[1:3], weights[4], *stride, *padding
    sizes = dict(zip(names, values, strict=True))
    for side in "HW":
        room = sizes[side] + 2 * sizes[f"P{side}"] - sizes[f"K{side}"]
        sizes[f"O{side}"] = room // sizes[f"S{side}"] + 1
    return sizes
