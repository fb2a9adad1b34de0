"""The data of a case, as a name or a file that each contender's process can load."""

from pathlib import Path

import numpy as np

import fedrobust
from benchmarks.cases import CIFAR, Case

CIFAR_USERS, CIFAR_USER_SIZE, CIFAR_CLASSES, CIFAR_SHAPE = 1200, 50, 10, (3, 32, 32)


def data_source(given: str, case: Case, folder: Path, small: bool = False) -> str:
    """`small` keeps the users of two cohorts, so that scoring them all takes little time."""
    few = 2 * case.users
    if case.model == CIFAR.model:
        return _saved(synthetic_cifar(few if small else CIFAR_USERS), folder)
    source = str(Path(given).resolve()) if Path(given).is_file() else given
    if not small:
        return source
    data = fedrobust.load(source)
    positions = np.random.default_rng(0).permutation(len(data.users))
    return _saved(data.select(positions[:few]), folder)


def synthetic_cifar(users: int) -> fedrobust.Federation:
    """Images of CIFAR-10's shape, dealt at random. A class is a pattern of squares under noise."""
    random = np.random.default_rng(0)
    labels = random.permutation(users * CIFAR_USER_SIZE) % CIFAR_CLASSES
    squares = random.integers(128, size=(CIFAR_CLASSES, 3, 4, 4), dtype=np.uint8)
    patterns = squares.repeat(8, axis=2).repeat(8, axis=3)
    noise = random.integers(128, size=(len(labels), *CIFAR_SHAPE), dtype=np.uint8)
    owners = np.arange(users).repeat(CIFAR_USER_SIZE)
    return fedrobust.Federation.from_arrays(patterns[labels] + noise, labels, owners)


def _saved(data: fedrobust.Federation, folder: Path) -> str:
    path = folder / "data.npz"
    np.savez(path, images=data.features, labels=data.labels, writer=data.users.repeat(data.sizes))
    return str(path)
