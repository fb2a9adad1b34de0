"""Ways in which some training users are faulty or hostile. All are seeded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import require_between, require_positive
from fedrobust._util.randomness import Purpose, generator
from fedrobust._util.specs import parse_spec

RANDOM_LABELS, FLIPPED_LABELS, INPUTS = "random labels", "flipped labels", "inputs"
UPDATES, LOSSES = "updates", "losses"
DEFAULT_SHARE = 0.2
NUMBERS_PER_PASS = 1 << 22


class Corruption(NamedTuple):
    """What is wrong with this `share` of the training users, and by what factor."""

    kind: str
    share: float
    strength: float = 1.0

    def victims(self, training_users: int, seed: int) -> NDArray[np.bool_]:
        """With the same seed, a larger share includes a smaller one, whatever the kind."""
        ranks = generator(seed, Purpose.CORRUPTION).permutation(training_users)
        return ranks < round(self.share * training_users)


def random_labels(share: float = DEFAULT_SHARE) -> Corruption:
    return Corruption(RANDOM_LABELS, share)


def flipped_labels(share: float = DEFAULT_SHARE) -> Corruption:
    return Corruption(FLIPPED_LABELS, share)


def noisy_inputs(share: float = DEFAULT_SHARE, std: float = 2.0) -> Corruption:
    require_positive("std", std)
    return Corruption(INPUTS, share, std)


def reversed_updates(share: float = DEFAULT_SHARE, factor: float = 1.0) -> Corruption:
    require_positive("factor", factor)
    return Corruption(UPDATES, share, -factor)


def scaled_updates(share: float = DEFAULT_SHARE, factor: float = 10.0) -> Corruption:
    require_positive("factor", factor)
    return Corruption(UPDATES, share, factor)


def inflated_losses(share: float = DEFAULT_SHARE, factor: float = 10.0) -> Corruption:
    require_positive("factor", factor)
    return Corruption(LOSSES, share, factor)


CORRUPTIONS: dict[str, Callable[..., Corruption]] = {
    "random-labels": random_labels,
    "flipped-labels": flipped_labels,
    "noisy-inputs": noisy_inputs,
    "reversed-updates": reversed_updates,
    "scaled-updates": scaled_updates,
    "inflated-losses": inflated_losses,
}


def parse_corruption(text: str | None) -> Corruption | None:
    if not text:
        return None
    corruption = parse_spec("corruption", text, CORRUPTIONS).build()
    require_between("share", corruption.share, 0, 1)
    return corruption


def corrupted_array(text: str | None) -> str | None:
    """Return the name of the federation's array that this makes wrong, if any."""
    corruption = parse_corruption(text)
    arrays = {RANDOM_LABELS: "labels", FLIPPED_LABELS: "labels", INPUTS: "features"}
    return arrays.get(corruption.kind) if corruption else None


def wrong_labels(
    kind: str, labels: NDArray[Any], values: NDArray[Any], random: np.random.Generator
) -> NDArray[Any]:
    """Draw from the sorted `values`, or reverse their order. Other labels, as of padding, stay."""
    ranks = values.searchsorted(labels).clip(max=len(values) - 1)
    wrong = random.choice(values, labels.shape) if kind == RANDOM_LABELS else values[::-1][ranks]
    return np.where(values[ranks] == labels, wrong, labels)


def add_noise(features: NDArray[Any], std: float, random: np.random.Generator) -> None:
    """`std` is relative to each column's own, or to that of all an image's pixels."""
    step = 1 + NUMBERS_PER_PASS // features[0].size
    sample = features[:: 1 + len(features) // step].astype(np.float32)
    spread = np.nan_to_num(np.nanstd(sample, axis=0 if features.ndim == 2 else None))
    for first in range(0, len(features), step):
        part = features[first : first + step]
        noisy = part + std * spread * random.standard_normal(part.shape, np.float32)
        if features.dtype.kind != "f":
            limits = np.iinfo(features.dtype)
            noisy = noisy.round().clip(limits.min, limits.max)
        part[:] = noisy
