"""Seeded ways to deal examples out to users, for data that has none. Nobody is left empty."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.errors import require_between, require_count, require_positive
from fedrobust._util.indices import Indices
from fedrobust._util.randomness import Purpose, generator
from fedrobust._util.specs import parse_spec
from fedrobust.data.columns import group_by_user
from fedrobust.data.federation import Federation
from fedrobust.data.labels import PADDING
from fedrobust.errors import InputError

TARGET_BINS = 10
PASSES_IN_PLACE = 8


def iid(labels: Indices, random: Generator, users: int) -> Indices:
    """Equal shares, at random."""
    return random.permutation(len(labels)) % users


def dirichlet(labels: Indices, random: Generator, users: int, alpha: float = 0.5) -> Indices:
    """Each class is shared out in proportions from a Dirichlet; a small `alpha` skews more."""
    require_positive("alpha", alpha)
    owners = np.empty(len(labels), np.int64)
    for rows in np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1]):
        owners[rows] = _in_proportion(len(rows), random.dirichlet(np.full(users, alpha)), random)
    return owners


def shards(labels: Indices, random: Generator, users: int, per_user: int = 2) -> Indices:
    """Examples are sorted by class and cut into equal shards, and each user gets a few."""
    require_count("per_user", per_user)
    count = users * per_user
    if count > len(labels):
        raise InputError(f"{len(labels):,} examples cannot make {count:,} shards")
    rank = np.lexsort((random.random(len(labels)), labels)).argsort()
    return (random.permutation(count) % users)[rank * count // len(labels)]


def size_skew(labels: Indices, random: Generator, users: int, sigma: float = 1.0) -> Indices:
    """Sizes are log-normal with this `sigma`, and examples are drawn at random."""
    require_between("sigma", sigma, 0, 20)
    return _in_proportion(len(labels), random.lognormal(0, sigma, users), random)


PARTITIONERS: dict[str, Callable[..., Indices]] = {
    "iid": iid,
    "dirichlet": dirichlet,
    "shards": shards,
    "size-skew": size_skew,
}


class Partition:
    """`NAME:KEY=VALUE,...`. Every partitioner takes `users`, by default 100, and `seed`."""

    def __init__(self, spec: str) -> None:
        parsed = parse_spec("partition", spec, PARTITIONERS)
        self._users = parsed.values.setdefault("users", 100)
        self._seed = parsed.values.pop("seed", 0)
        require_count("users", self._users)
        require_count("seed", self._seed, least=0)
        parsed.require_fit(positional=2)
        self._deal = parsed.build

    def owners(self, targets: NDArray[Any]) -> Indices:
        if self._users > len(targets):
            raise InputError(
                f"{len(targets):,} examples cannot make {self._users:,} users; "
                "ask for fewer, as in --partition dirichlet:users=N"
            )
        random = generator(self._seed, Purpose.PARTITION)
        owners = self._deal(as_classes(targets), random)
        # Users who got nothing take an example from those who have more than one.
        empty = np.flatnonzero(np.bincount(owners, minlength=self._users) == 0)
        spare = np.delete(np.arange(len(owners)), np.unique(owners, return_index=True)[1])
        owners[random.choice(spare, len(empty), replace=False)] = empty
        return owners

    def deal(self, data: Federation) -> Federation:
        users, offsets, order = group_by_user(self.owners(data.labels))
        return data.regrouped(order, users, offsets)

    def deal_in_place(self, data: Federation) -> Federation:
        """Deal without a second copy of the features. `data` is of no use afterwards."""
        users, offsets, order = group_by_user(self.owners(data.labels))
        flat = data.features.reshape(len(data.features), -1)
        for columns in np.array_split(flat, PASSES_IN_PLACE, axis=1):
            columns[:] = columns[order]
        bare = replace(data, features=flat[:, :0]).regrouped(order, users, offsets)
        return replace(bare, features=flat.reshape(data.features.shape))


def partition(y: ArrayLike, spec: str = "dirichlet") -> Indices:
    """Return an owner for each label, target or row of them, to pass to `Federation.from_arrays`.

    Args:
        spec: `"iid"`, `"dirichlet:alpha=0.5"`, `"shards:per_user=2"` or `"size-skew:sigma=1"`,
            each also with `users=` and `seed=`.
    """
    return Partition(spec).owners(np.atleast_1d(y))


def as_classes(targets: NDArray[Any]) -> Indices:
    """Number the distinct labels. Regression targets count by their decile."""
    targets = _one_a_row(targets)
    levels, classes = np.unique(targets, return_inverse=True)
    if targets.dtype.kind != "f" or len(levels) <= TARGET_BINS:
        return classes
    return np.digitize(targets, np.quantile(targets, np.arange(1, TARGET_BINS) / TARGET_BINS))


def _one_a_row(targets: NDArray[Any]) -> NDArray[Any]:
    """Flags count by the rarest that applies, and amounts or tokens by the first."""
    if targets.size == len(targets):
        return targets.ravel()
    rows = targets.reshape(len(targets), -1)
    if ((rows == 0) | (rows == 1)).all():
        flags = rows.astype(bool)
        rarest_first = np.argsort(flags.sum(axis=0), kind="stable")
        return np.where(flags.any(axis=1), rarest_first[flags[:, rarest_first].argmax(axis=1)], -1)
    return rows[np.arange(len(rows)), (rows != PADDING).argmax(axis=1)]


def _in_proportion(count: int, shares: NDArray[np.float64], random: Generator) -> Indices:
    ends = (shares.cumsum() / shares.sum())[:-1] * count
    return np.searchsorted(ends, random.permutation(count) + 0.5)
