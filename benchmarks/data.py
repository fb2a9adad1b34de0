"""The data of a case, as a name or a file that each contender's process can load."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from pyarrow import csv, table

import fedrobust
from benchmarks.cases import DATA_SETS, Case
from fedrobust.data.labels import PADDING

CIFAR_USERS, CIFAR_USER_SIZE, CIFAR_CLASSES, CIFAR_SHAPE = 1200, 50, 10, (3, 32, 32)
SITES, SITE_SIZES = 500, (40, 320)
SENTENCES_A_USER, POSTS_A_USER = 16, 48
# In BERT's vocabulary: the mark that opens a row, and where the whole words begin.
FIRST_TOKEN, FIRST_WORD, WORDS_A_CLASS = 101, 2000, 8


def data_source(
    given: str, case: Case, folder: Path, small: bool = False, cifar10: str | None = None
) -> str:
    """Return the case's data, from `given` unless it is generated or CIFAR-10.

    `small` keeps the users of two cohorts, so that scoring them all takes little time.
    """
    users = 2 * case.users if small else case.population
    if case.data == "sites":
        return _table_of_sites(users or SITES, folder)
    if case.data in GENERATED and not (case.data == "cifar10" and cifar10):
        return _saved(GENERATED[case.data](users or CIFAR_USERS), folder)
    if case.data == "cifar10":
        data = fedrobust.load(cifar10, partition=f"iid:users={CIFAR_USERS}")
    else:
        source = str(Path(given).resolve()) if Path(given).exists() else given
        if not users or case.data == "heart":  # a table in an npz file would lose its scaling
            return source
        data = fedrobust.load(source)
    positions = np.random.default_rng(0).permutation(len(data.users))
    return _saved(data.select(positions[:users]), folder)


def load(source: str, case: Case) -> fedrobust.Federation:
    return fedrobust.load(source, **case.data_set.columns)


def synthetic_cifar(users: int) -> fedrobust.Federation:
    """Images of CIFAR-10's shape, dealt at random. A class is a pattern of squares under noise."""
    random = np.random.default_rng(0)
    labels = random.permutation(users * CIFAR_USER_SIZE) % CIFAR_CLASSES
    squares = random.integers(128, size=(CIFAR_CLASSES, 3, 4, 4), dtype=np.uint8)
    patterns = squares.repeat(8, axis=2).repeat(8, axis=3)
    noise = random.integers(128, size=(len(labels), *CIFAR_SHAPE), dtype=np.uint8)
    owners = np.arange(users).repeat(CIFAR_USER_SIZE)
    return fedrobust.Federation.from_arrays(patterns[labels] + noise, labels, owners)


def sentences(users: int) -> fedrobust.Federation:
    """Rows of unequal length, padded with 0. Each class has a few words of its own."""
    random, (length,) = np.random.default_rng(0), DATA_SETS["sentences"].shape
    labels = random.integers(2, size=users * SENTENCES_A_USER)
    words = random.integers(WORDS_A_CLASS, size=(len(labels), length))
    tokens = FIRST_WORD + WORDS_A_CLASS * labels[:, None] + words
    tokens[:, 0] = FIRST_TOKEN
    tokens[_past_the_end(len(labels), length, random)] = 0
    return fedrobust.Federation.from_arrays(
        tokens, labels, np.arange(users).repeat(SENTENCES_A_USER)
    )


def posts(users: int) -> fedrobust.Federation:
    """Rows of words by Zipf's law, of unequal length. Each word's target is the next."""
    random, ((length,), vocabulary, *_) = np.random.default_rng(0), DATA_SETS["posts"]
    owners = np.arange(users).repeat(POSTS_A_USER)
    words = random.zipf(1.3, size=(len(owners), length + 1)) % vocabulary
    words[0, 0] = words[0, 1] = vocabulary - 1  # the command sizes its model by the largest
    targets = np.where(_past_the_end(len(owners), length, random), PADDING, words[:, 1:])
    return fedrobust.Federation.from_arrays(words[:, :-1], targets, owners)


GENERATED: dict[str, Callable[[int], fedrobust.Federation]] = {
    "cifar10": synthetic_cifar,
    "sentences": sentences,
    "posts": posts,
}


def _past_the_end(rows: int, length: int, random: np.random.Generator) -> np.ndarray:
    return np.arange(length) >= random.integers(length // 2, length + 1, size=(rows, 1))


def _table_of_sites(sites: int, folder: Path) -> str:
    """As wide as the hospitals' table, with a logistic target and a shift for each site."""
    random, (width,) = np.random.default_rng(0), DATA_SETS["sites"].shape
    site = np.arange(sites).repeat(random.integers(*SITE_SIZES, size=sites))
    values = random.normal(size=(len(site), width)) + random.normal(size=(sites, width))[site] / 2
    disease = values @ random.normal(size=width) > random.logistic(size=len(site))
    columns = {f"measure_{number}": it.round(3) for number, it in enumerate(values.T)}
    path = folder / "sites.csv"
    csv.write_csv(table({"site": site, **columns, "disease": disease.astype(int)}), path)
    return str(path)


def _saved(data: fedrobust.Federation, folder: Path) -> str:
    path = folder / "data.npz"
    np.savez(path, x=data.features, y=data.labels, users=data.users.repeat(data.sizes))
    return str(path)
