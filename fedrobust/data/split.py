"""Seeded choices of users: who trains, validates or tests, and who is in each round."""

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.federation import Indices
from fedrobust.errors import InputError
from fedrobust.randomness import Purpose, generator
from fedrobust.settings import Settings

TRAIN, VALIDATION, TEST = "train", "validation", "test"


def split_users(count: int, settings: Settings) -> NDArray[np.str_]:
    """Name each user's side. Validation users come out of the training side."""
    test = round(count * settings.test_fraction)
    validation = round(count * settings.validation_fraction)
    train = count - test - validation
    if min(test, train) < 1 or (settings.validation_fraction and not validation):
        raise InputError(
            f"too few users to split: {count} would give {train} for training, "
            f"{validation} for validation and {test} for testing"
        )
    if settings.users_per_round > train:
        raise InputError(
            f"{settings.users_per_round} users per round were asked for, "
            f"but only {train} of the {count} users are training users"
        )
    sides = np.repeat([TEST, VALIDATION, TRAIN], [test, validation, train])
    return sides[generator(settings.seed, Purpose.SPLIT).permutation(count)]


def draw_cohort(training: Indices, settings: Settings, round: int) -> Indices:
    """Draw one round's users uniformly, without replacement."""
    random = generator(settings.seed, Purpose.COHORT, round)
    return np.sort(random.choice(training, settings.users_per_round, replace=False))
