"""Centring and scaling of inputs and targets, fitted on training examples only."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.indices import Indices
from fedrobust.data.federation import Federation

NUMBERS_PER_PASS = 1 << 18
PIXELS, TABLE, ARRAY, NONE = "pixels", "table", "array", "none"
STANDARDISED, UNCENTRED = "standardised", "uncentred"
# Below this variance, relative to the squared mean, float32 holds little but rounding.
MIN_VARIANCE = 1e-11
SPARSE_SHARE = 0.25


class ScalingKind(NamedTuple):
    """What is done to the inputs, and to a regression's targets.

    Pixels are fitted to the data, unless a pretrained model needs this `mean` and `std` for each
    channel, in units of 255.
    """

    inputs: str = NONE
    target: str = NONE
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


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
    """What a node discloses so that the server can fit the scaling.

    Each sum has an entry per feature, and then one per amount to predict. `magnitudes` sums
    absolute values. `extremes` are the darkest and the brightest of all pixels.
    """

    counts: NDArray[Any]
    sums: NDArray[Any]
    squares: NDArray[Any]
    magnitudes: NDArray[Any]
    extremes: NDArray[Any]


def scaling_kind(data: Federation, standardise_arrays: bool = False) -> ScalingKind:
    """Tables and bytes are always scaled. Other arrays may be meant as they are."""
    is_scaled = data.task == "regression" and (standardise_arrays or data.schema)
    target = STANDARDISED if is_scaled else NONE
    if data.schema:
        return ScalingKind(TABLE, target)
    if data.features.dtype == np.uint8:
        return ScalingKind(PIXELS, target)
    return ScalingKind(ARRAY if standardise_arrays else NONE, target)


def amounts(task: str, target_shape: tuple[int, ...]) -> int:
    """Return the number of entries that `Totals` has for the targets. Classes have a spare one."""
    return math.prod(target_shape) if task == "regression" else 1


def take_totals(data: Federation, pieces: Iterable[Indices]) -> Totals:
    width = amounts(data.task, data.labels.shape[1:])
    size = data.features[0].size + width
    counts, sums, squares, magnitudes = np.zeros((4, size))
    totals = Totals(counts, sums, squares, magnitudes, extremes=np.array([255.0, 0.0]))
    step = 1 + NUMBERS_PER_PASS // size
    for rows in pieces:
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            features = data.features[part].reshape(len(part), -1)
            targets = data.labels[part].reshape(len(part), -1)[:, :width]
            if features.dtype == np.uint8:
                _add_pixels(totals, features)
                _add_numbers(totals, targets)
            else:
                _add_numbers(totals, np.c_[features, targets])
    return totals


def fit_scaling(kind: ScalingKind, shape: tuple[int, ...], parts: Sequence[Totals]) -> Scaling:
    if kind.inputs == NONE:
        return Scaling.of(np.ones(shape), np.zeros(shape))
    moments, size = _Moments.of(parts), math.prod(shape)
    features = _Moments._make(moment[:size] for moment in moments)
    factor: NDArray[Any]
    offset: NDArray[Any]
    if kind.mean:
        factor, offset, _ = public_scaling(kind, shape)
    elif kind.inputs == PIXELS:
        # Each pixel is divided by its largest possible distance from the mean image. On FEMNIST
        # this is the paper's (x - mean) / mean, but it also holds for white ink on black.
        low = min(part.extremes[0] for part in parts)
        high = max(part.extremes[1] for part in parts)
        mean = features.mean
        reach = np.maximum(mean - low, high - mean).clip(min=0.5)
        factor, offset = 1 / reach, -mean / reach
    else:
        if len(shape) == 3:
            features = features.by_channel(shape[0])
        spread = features.spread
        # A rare category, or a pixel that is seldom inked, would become a huge input.
        if kind.inputs == TABLE:
            spread[features.mean == features.square] = 1
        else:
            sparse = features.magnitude**2 < SPARSE_SHARE * features.square
            spread[sparse] = features.square[sparse] / features.magnitude[sparse]
        # What never varies in training, such as a category that only test users have, is ignored.
        factor = np.where(features.varies, 1 / spread, 0)
        offset = -features.mean * factor
    target = _target_scaling(kind.target, _Moments._make(moment[size:] for moment in moments))
    return Scaling.of(factor.reshape(shape), offset.reshape(shape), target.squeeze())


def public_scaling(kind: ScalingKind, shape: tuple[int, ...]) -> Scaling:
    """Learn nothing from the data. Pixels get the given mean and spread, or run from -1 to 1."""
    if kind.inputs != PIXELS:
        return fit_scaling(ScalingKind(), shape, [])
    given = kind.mean or (0.5,), kind.std or (0.5,)
    channels = (-1, 1, 1) if len(shape) == 3 and shape[0] == len(given[0]) else (-1,)
    mean, std = (np.broadcast_to(np.reshape(it, channels), shape) for it in given)
    return Scaling.of(1 / (255 * std), -mean / std)


def _target_scaling(kind: str, moments: "_Moments") -> NDArray[np.float64]:
    unit, origin = np.ones_like(moments.mean), np.zeros_like(moments.mean)
    if kind == STANDARDISED:
        unit, origin = moments.spread, moments.mean
    elif kind == UNCENTRED:
        unit = np.where(moments.square > 0, np.sqrt(moments.square), 1)
    return np.stack([unit, origin])


class _Moments(NamedTuple):
    """The means of the values, of their squares and of their absolute values."""

    mean: NDArray[np.float64]
    square: NDArray[np.float64]
    magnitude: NDArray[np.float64]

    @classmethod
    def of(cls, parts: Sequence[Totals]) -> "_Moments":
        totals = [(it.counts, it.sums, it.squares, it.magnitudes) for it in parts]
        counts, *sums = np.sum(totals, axis=0)
        return cls._make(total / counts.clip(min=1) for total in sums)

    @property
    def varies(self) -> NDArray[np.bool_]:
        return self.square - self.mean**2 > MIN_VARIANCE * self.mean**2

    @property
    def spread(self) -> NDArray[np.float64]:
        return np.sqrt(np.where(self.varies, self.square - self.mean**2, 1))

    def by_channel(self, channels: int) -> "_Moments":
        """Give all the pixels of a channel the same moments, as convolutions expect."""
        means = (moment.reshape(channels, -1).mean(axis=1) for moment in self)
        return _Moments._make(mean.repeat(len(self.mean) // channels) for mean in means)


def _add_pixels(totals: Totals, pixels: NDArray[np.uint8]) -> None:
    totals.counts[: pixels.shape[1]] += len(pixels)
    totals.sums[: pixels.shape[1]] += pixels.sum(axis=0, dtype=np.uint32)
    low, high = totals.extremes
    totals.extremes[:] = min(low, pixels.min()), max(high, pixels.max())


def _add_numbers(totals: Totals, columns: NDArray[Any]) -> None:
    """Add to as many of the last entries as there are columns."""
    values, last = columns.astype(np.float64), slice(-columns.shape[1], None)
    known = np.isfinite(values)
    values[~known] = 0
    totals.counts[last] += known.sum(axis=0)
    totals.sums[last] += values.sum(axis=0)
    totals.squares[last] += (values**2).sum(axis=0)
    totals.magnitudes[last] += np.abs(values).sum(axis=0)
