"""Seeded choices: which users or examples train, validate or test, and who is in each round."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.federation import Federation, Indices, concatenated_ranges
from fedrobust.errors import InputError
from fedrobust.randomness import Keys, Purpose, generator, round_keys, shuffled_ranges
from fedrobust.settings import Settings

TRAIN, VALIDATION, TEST = "train", "validation", "test"


class Portion(NamedTuple):
    """A stretch of each user's examples, in an order that the seed fixes. By default, all."""

    start: float = 0.0
    stop: float = 1.0
    seed: int = 0

    def sizes(self, whole: Indices) -> Indices:
        return _cut(whole, self.stop) - _cut(whole, self.start)

    def rows(self, data: Federation, users: Indices, keys: Keys) -> tuple[Indices, Indices]:
        """Return these users' rows, user after user, and how many each has."""
        whole = data.sizes[users]
        if (self.start, self.stop) == (0, 1):
            return data.rows(users), whole
        order = shuffled_ranges(whole, round_keys(keys, self.seed, 0, Purpose.SPLIT))
        sizes = self.sizes(whole)
        kept = concatenated_ranges(whole.cumsum() - whole + _cut(whole, self.start), sizes)
        return order[kept] + np.repeat(data.offsets[users], sizes), sizes


class Side(NamedTuple):
    """Users by position, and the number and portion of their examples on this side."""

    users: Indices
    sizes: Indices
    portion: Portion

    def select(self, members: Indices | NDArray[np.bool_]) -> "Side":
        return Side(self.users[members], self.sizes[members], self.portion)


def split_users(sizes: Indices, settings: Settings) -> dict[str, Side]:
    """Return the three sides. Validation comes out of the training side."""
    count, fractions = len(sizes), (settings.test_fraction, settings.validation_fraction)
    sides = {}
    if settings.split == "users":
        counts = [round(count * fraction) for fraction in fractions]
        names = np.repeat([TEST, VALIDATION, TRAIN], [*counts, max(0, count - sum(counts))])
        names = names[generator(settings.seed, Purpose.SPLIT).permutation(count)]
        for name in (TRAIN, VALIDATION, TEST):
            users = np.flatnonzero(names == name)
            sides[name] = Side(users, sizes[users], Portion())
    else:
        bounds = {TRAIN: (sum(fractions), 1.0), VALIDATION: (fractions[0], sum(fractions))}
        for name, (start, stop) in (bounds | {TEST: (0.0, fractions[0])}).items():
            portion = Portion(start, stop, settings.seed)
            users = np.flatnonzero(portion.sizes(sizes))
            sides[name] = Side(users, portion.sizes(sizes[users]), portion)

    train, validation, test = (len(side.users) for side in sides.values())
    if min(test, train) < 1 or (settings.validation_fraction and not validation):
        few = "users" if settings.split == "users" else "examples per user"
        raise InputError(
            f"too few {few} to split: of {count} users, {train} would be for training, "
            f"{validation} for validation and {test} for testing"
        )
    if (settings.users_per_round or 0) > train:
        raise InputError(
            f"{settings.users_per_round} users per round were asked for, "
            f"but only {train} of the {count} users are training users"
        )
    return sides


def draw_cohort(population: int, settings: Settings, round: int) -> Indices:
    """Draw one round's users uniformly, without replacement, as positions on the training side."""
    random = generator(settings.seed, Purpose.COHORT, round)
    return np.sort(random.choice(population, settings.users_per_round or population, False))


def _cut(sizes: Indices, fraction: float) -> Indices:
    """Round down, so that the last stretch, which trains, is never empty."""
    return (sizes * fraction + 1e-9).astype(np.int64)
