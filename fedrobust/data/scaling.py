"""Centring and scaling of 8-bit images and of tables, fitted on training examples only."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust.data.federation import Federation, Indices

NUMBERS_PER_PASS = 1 << 18
PIXELS, TABLE, NONE = "pixels", "table", "none"


class Scaling(NamedTuple):
    """The model's inputs are `raw * factor + offset`, with 0 for a missing number.

    A regression's prediction is `output * target[0] + target[1]`.
    """

    factor: NDArray[np.float32]
    offset: NDArray[np.float32]
    target: NDArray[np.float32]

    def __call__(self, raw: ArrayLike) -> NDArray[np.float32]:
        return np.nan_to_num(np.asarray(raw, np.float32) * self.factor + self.offset)

    @classmethod
    def of(cls, factor: ArrayLike, offset: ArrayLike, target: ArrayLike = (1, 0)) -> "Scaling":
        return cls._make(np.asarray(part, np.float32) for part in (factor, offset, target))


class Totals(NamedTuple):
    """What a node discloses so that the server can fit the scaling: one entry per feature.

    For a table there is one more, for the target. For pixels, the extremes are over all features.
    """

    counts: NDArray[Any]
    sums: NDArray[Any]
    squares: NDArray[Any]
    extremes: NDArray[Any]


def scaling_kind(data: Federation, tokens: bool = False) -> str:
    if data.schema:
        return TABLE
    return PIXELS if data.features.dtype == np.uint8 and not tokens else NONE


def take_totals(data: Federation, pieces: Iterable[Indices]) -> Totals:
    size = data.features[0].size + bool(data.schema)
    totals = Totals._make([*np.zeros((3, size)), np.array([255.0, 0.0])])
    step = 1 + NUMBERS_PER_PASS // size
    for part in (
        rows[first : first + step] for rows in pieces for first in range(0, len(rows), step)
    ):
        values = data.features[part].reshape(len(part), -1)
        if data.schema:
            values = np.c_[values, data.labels[part]].astype(np.float64)
            totals.counts[:] += np.isfinite(values).sum(axis=0)
            totals.sums[:] += np.nansum(values, axis=0)
            totals.squares[:] += np.nansum(values**2, axis=0)
        else:
            totals.counts[:] += len(part)
            totals.sums[:] += values.sum(axis=0, dtype=np.uint32)
            low, high = totals.extremes
            totals.extremes[:] = min(low, values.min()), max(high, values.max())
    return totals


def fit_scaling(kind: str, shape: tuple[int, ...], parts: Sequence[Totals]) -> Scaling:
    if kind == NONE:
        return Scaling.of(np.ones(shape), np.zeros(shape))
    counts, sums, squares = np.sum([part[:3] for part in parts], axis=0)
    mean = sums / counts.clip(min=1)
    if kind == PIXELS:
        # Each pixel is divided by its largest possible distance from the mean image. On FEMNIST
        # this is the paper's (x - mean) / mean, but it also holds for white ink on black.
        low = min(part.extremes[0] for part in parts)
        high = max(part.extremes[1] for part in parts)
        reach = np.maximum(mean - low, high - mean).clip(min=0.5)
        return Scaling.of((1 / reach).reshape(shape), (-mean / reach).reshape(shape))

    variance = squares / counts.clip(min=1) - mean**2
    varies = variance > 1e-11 * mean**2
    spread = np.sqrt(np.where(varies, variance, 1))
    target = spread[-1], mean[-1]
    # Indicators are not stretched: a rare category would become a huge input.
    spread[sums == squares] = 1
    # What never varies in training, such as a category that only test users have, is ignored.
    factor = varies / spread
    return Scaling.of(factor[:-1], -(mean * factor)[:-1], target)
