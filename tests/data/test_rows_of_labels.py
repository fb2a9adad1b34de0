"""Several labels, amounts or tokens an example, and inputs by name, from file to partition."""

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.cli import main, overview
from fedrobust.data import cache
from fedrobust.data.partition import Partition

pytestmark = pytest.mark.usefixtures("in_tmp_path")

RANDOM = np.random.default_rng(0)
X, USERS = RANDOM.integers(9, size=(24, 4)), RANDOM.permutation(np.repeat(range(3), [4, 8, 12]))
LABELS = {
    "sequence": np.where(X > 6, -100, X),
    "multilabel": X % 2,
    "regression": X[:, :2] * 3,
    "classification": X[:, 0] % 2,
}


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("spec", [None, "dirichlet:users=5", "shards:users=4"])
def test_an_archives_rows_stay_whole(task, spec):
    split = np.where(X[:, 1] > 4, "test", "train")
    np.savez("a.npz", x=X, y=LABELS[task], split=split, **({} if spec else {"users": USERS}))
    data = fr.load("a.npz", task=None if task == "sequence" else task, partition=spec)
    owners = fr.partition(LABELS[task], spec) if spec else USERS
    rows = np.argsort(owners, kind="stable")
    assert (data.task, data.given_rows.tolist()) == (task, rows.tolist())
    assert np.array_equal(data.features, X[rows])
    assert np.array_equal(data.labels, LABELS[task][rows])
    assert np.array_equal(data.splits == 2, X[rows, 1] > 4)


def test_flags_are_dealt_by_the_rarest_that_applies():
    flags = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1]]).repeat(5, axis=0)
    owners = fr.partition(flags, "shards:users=4,per_user=1").reshape(4, 5)
    assert (owners == owners[:, :1]).all()


@pytest.mark.parametrize("task", LABELS)
def test_the_cache_keeps_each_task_and_the_rows_places(task):
    data = fr.Federation.from_arrays(X, LABELS[task], USERS, task=task)
    cache.cached("key", "stamp", "a", lambda: data)
    again = cache.cached("key", "stamp", "a", None)
    assert np.array_equal(again.given_rows, data.given_rows)
    assert (again.task, again.select(np.arange(3)).fingerprint) == (task, data.fingerprint)


@pytest.mark.parametrize(
    ("task", "y", "skew"),
    [
        ("sequence", [[0, 0, 0], [1, -100, -100]], "mean 0.500, p90 0.700"),
        ("multilabel", [[1, 1, 0], [0, 0, 0]], "mean 0.500, p90 0.633"),
        ("regression", [[0.5, 1], [0.5, 2]], "mean 0.000, p90 0.000"),
    ],
)
def test_the_data_command_counts_every_label(task, y, skew, capsys, monkeypatch):
    if task != "sequence":
        monkeypatch.setattr(overview.Figure, "savefig", lambda _, path, dpi: path.touch())
    np.savez("a.npz", x=X[:2], y=y, users=[0, 1])
    assert main(["data", "a.npz", "--task", task]) == 0
    assert skew in capsys.readouterr().out


def test_several_keys_of_a_data_set_are_inputs_by_name_and_survive_a_partition():
    items = [{"ids": row, "mask": row > 2, "labels": row % 3, "text": "unused"} for row in X]
    data = fr.Federation.from_datasets([items[:9], items[9:]], x=["ids", "mask"], y="labels")
    same = fr.Federation.from_arrays({"ids": X, "mask": X > 2}, X % 3, np.arange(24) // 9 > 0)
    dealt = Partition("iid:users=3").deal(data)
    assert dealt.fields == same.fields != ()
    assert np.array_equal(dealt.features, same.features[dealt.given_rows])
    assert np.array_equal(dealt.labels, same.labels[dealt.given_rows])
    items[20]["labels"] = [1]
    with pytest.raises(fr.InputError, match=r"user 1 has an example of shape \(1,\) at 'labels'"):
        fr.Federation.from_datasets([items[:9], items[9:]], x=["ids"], y="labels")


def test_min_examples_leaves_out_smaller_users_and_says_how_many(capsys):
    np.savez("a.npz", x=X, y=X[:, 0] % 2, users=USERS)
    data = fr.load("a.npz", min_examples=8)
    assert (data.users.tolist(), data.sizes.tolist()) == ([1, 2], [8, 12])
    assert "Left out 1 of 3 users" in capsys.readouterr().err
    table = {"user": USERS, "x": X[:, 1] / 2, "y": X[:, 0] % 2}
    assert fr.load(table, user_column="user", target="y", min_examples=9).users.tolist() == ["2"]
    for least, message in ((13, "the largest has 12"), (0, "at least 1")):
        with pytest.raises(fr.InputError, match=message):
            fr.load("a.npz", min_examples=least)
