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


def round_keys(keys: Keys, seed: int, round: int) -> Keys:
    """Derive each user's key for one round of local training."""
    salt = generator(seed, Purpose.LOCAL_TRAINING, round).integers(2**63)
    return fold_in(keys, salt)
