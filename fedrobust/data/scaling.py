"""Centring and scaling of 8-bit features, fitted on training users only."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust.data.federation import Federation, Indices


class Scaling(NamedTuple):
    """Turns raw examples into the model's inputs: `raw * factor + offset`."""

    factor: NDArray[np.float32]
    offset: NDArray[np.float32]

    def __call__(self, raw: ArrayLike) -> NDArray[np.float32]:
        return np.asarray(raw, np.float32) * self.factor + self.offset

    @classmethod
    def identity(cls, shape: tuple[int, ...]) -> "Scaling":
        return cls(np.ones(shape, np.float32), np.zeros(shape, np.float32))


class PixelTotals(NamedTuple):
    """What a node discloses so that the server can fit the scaling."""

    sums: NDArray[Any]
    examples: NDArray[Any]
    extremes: NDArray[Any]


def pixel_totals(federation: Federation, positions: Indices) -> PixelTotals:
    sums = np.zeros(federation.example_shape, np.int64)
    low, high = 255, 0
    for position in positions:
        pixels = federation.features[slice(*federation.offsets[position : position + 2])]
        sums += pixels.sum(axis=0, dtype=np.int64)
        low, high = min(low, pixels.min()), max(high, pixels.max())
    return PixelTotals(sums, np.array(federation.sizes[positions].sum()), np.array([low, high]))


def fit_scaling(parts: Sequence[PixelTotals]) -> Scaling:
    """Subtract the mean image, and divide each pixel by its largest possible distance from it.

    On FEMNIST this is the paper's (x - mean) / mean, but it also holds for white ink on black.
    """
    mean = sum(part.sums for part in parts) / sum(part.examples for part in parts)
    extremes = np.concatenate([part.extremes for part in parts])
    reach = np.maximum(mean - extremes.min(), extremes.max() - mean).clip(min=0.5)
    return Scaling((1 / reach).astype(np.float32), (-mean / reach).astype(np.float32))
