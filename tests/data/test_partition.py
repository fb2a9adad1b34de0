import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedrobust as fr
from fedrobust._util.randomness import user_keys
from fedrobust.data.split import split_users
from fedrobust.settings import Settings
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

LABELS = np.arange(60_000) % 10


def counts(spec):
    table = np.zeros((200, 10))
    np.add.at(table, (fr.partition(LABELS, spec + ",users=200"), LABELS), 1)
    return table


@given(
    st.sampled_from(["iid:", "dirichlet:alpha=0.001", "shards:per_user=1", "size-skew:sigma=9"]),
    st.integers(1, 40),
    st.integers(0, 9),
)
def test_everyone_gets_an_example_and_the_seed_decides_which(spec, users, seed):
    owners, again = (
        fr.partition(LABELS[:40], f"{spec},users={users},seed={seed}") for _ in range(2)
    )
    assert set(owners) == set(range(users))
    assert np.array_equal(owners, again)


def test_each_partitioner_has_the_distribution_it_names():
    assert set(counts("iid:").sum(axis=1)) == {300}
    assert not np.array_equal(counts("iid:"), counts("iid:seed=1"))
    assert set(counts("shards:per_user=3").ravel()) <= {0, 100, 200, 300}
    assert np.log(counts("size-skew:sigma=0.7").sum(axis=1)).std() == pytest.approx(0.7, rel=0.15)
    for alpha in (0.3, 3):
        variance = 199 / 200**2 / (200 * alpha + 1)
        assert (counts(f"dirichlet:alpha={alpha}") / 6000).var() == pytest.approx(variance, rel=0.2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("magic", "unknown partition"),
        ("iid:alpha=1", "parameters are: users"),
        ("iid", "100 users"),
    ],
)
def test_a_bad_partition_is_named(spec, message):
    with pytest.raises(fr.InputError, match=message):
        fr.partition(LABELS[:50], spec)


@given(st.lists(st.integers(1, 30), max_size=8), st.integers(0, 9))
def test_a_split_within_users_puts_each_row_on_one_side(sizes, seed):
    data = random_federation([20, *sizes])
    settings = Settings(split="within", test_fraction=0.3, validation_fraction=0.1, seed=seed)
    sides, everything = split_users(data.sizes, settings), []
    for side in sides.values():
        rows, sizes = side.example_range.rows(data, side.users, user_keys(data.users[side.users]))
        assert np.array_equal(
            np.searchsorted(data.offsets, rows, "right") - 1, side.users.repeat(sizes)
        )
        assert np.array_equal(sizes, side.sizes)
        everything += rows.tolist()
    assert sorted(everything) == list(range(len(data.labels)))
    assert len(sides["train"].users) == len(data.users)
    assert [side.sizes[0] for side in sides.values()] == [12, 2, 6]


def test_held_out_rows_within_users_never_train():
    data, options = random_federation([1, 10, 20, 8]), {"split": "within", "test_fraction": 0.25}
    first = quietly(data, **options)
    assert first.users["split"].tolist() == ["train"] + ["train", "test"] * 3
    side = split_users(data.sizes, Settings(**options))["test"]
    rows, _ = side.example_range.rows(data, side.users, user_keys(data.users[side.users]))
    data.features[rows] *= -1
    second = quietly(data, **options)
    assert np.array_equal(flat(first.model), flat(second.model))
    assert np.array_equal(
        first.users["loss"] != second.users["loss"], first.users["split"] == "test"
    )
