"""Every random choice is a function of (seed, purpose, round, user), never of shared state."""

import hashlib
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]


class Purpose(IntEnum):
    SPLIT = 1
    MODEL = 2
    COHORT = 3
    LOCAL_TRAINING = 4
    DROPOUT = 5
    STRAGGLERS = 6
    AUGMENTATION = 7
    GLOBAL_GENERATORS = 8
    MONITORING = 9
    PARTITION = 10
    RULE = 11
    CORRUPTION = 12
    PRIVACY = 13


def generator(seed: int, purpose: Purpose, round: int = 0) -> np.random.Generator:
    return np.random.default_rng([purpose, round, seed])


def user_keys(users: NDArray[np.generic]) -> Keys:
    """Hash user ids, so that a user's draws do not depend on which node holds them."""
    digests = (hashlib.blake2b(str(user).encode(), digest_size=8).digest() for user in users)
    return np.frombuffer(b"".join(digests), "<u8")


def fold_in(keys: Keys, counters: ArrayLike) -> Keys:
    """Return draw number `counters` of the SplitMix64 stream that starts at each key."""
    mixed = keys + np.atleast_1d(counters).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def round_keys(
    keys: Keys, seed: int, round: int, purpose: Purpose = Purpose.LOCAL_TRAINING
) -> Keys:
    """Derive each user's key for one round."""
    return fold_in(keys, generator(seed, purpose, round).integers(2**63))


def uniform(keys: Keys) -> NDArray[np.float64]:
    """Read each key as a draw from [0, 1)."""
    return (keys >> np.uint64(11)) / 2.0**53


def shuffled_ranges(lengths: NDArray[np.int64], keys: Keys) -> NDArray[np.int64]:
    """Join a permutation of `range(length)` for each key."""
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    # One sort shuffles them all: the range's number in the high bits, a random draw below.
    draws = fold_in(np.repeat(keys, lengths), within) >> np.uint64(24)
    number = np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)
    ranks = number << np.uint64(40) | draws
    # Sorting values is several times as fast as sorting positions, if there is room to carry those.
    bits = int(lengths.max(initial=0)).bit_length()
    if len(lengths).bit_length() + bits > 24:
        return within[np.argsort(ranks)]
    packed = np.sort(ranks << np.uint64(bits) | within.view(np.uint64))
    return (packed & np.uint64((1 << bits) - 1)).view(np.int64)
