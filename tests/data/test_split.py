"""Which rows a model is tested on."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedrobust as fr
from fedrobust._util.randomness import user_keys
from fedrobust.data.split import split_data
from fedrobust.settings import Settings
from tests.support.data import random_federation
from tests.support.runs import quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

RANDOM = np.random.default_rng(0)
X, OWNERS = RANDOM.normal(size=(240, 6)), np.arange(240) // 20


def on_test_side(result):
    return np.isin(OWNERS, result.users["user"][result.users["split"] == "test"])


@pytest.mark.parametrize(
    ("users", "split", "tests"), [(4, "within", 4), (19, "within", 19), (20, "users", 10)]
)
def test_few_users_all_train_and_are_all_tested(users, split, tests):
    result = fr.simulate(random_federation([10] * users), "linear", rounds=1, progress=False)
    assert result.summary["settings"]["split"] == split
    assert (
        (result.users["split"] == "test").sum() == (result.users["split"] == "train").sum() == tests
    )


@pytest.mark.parametrize(
    "y", [(X[:, 0] > 1).astype(int), np.exp(X[:, 0])], ids=["classes", "amounts"]
)
def test_the_constant_is_fitted_on_training_users_and_scored_on_the_rest(y):
    result = quietly(fr.Federation.from_arrays(x=X, y=y, users=OWNERS))
    constant, on_test = result.summary["constant"], on_test_side(result)
    assert constant["prediction"] == pytest.approx(np.median(y[~on_test]))
    errors = np.abs(y[on_test] - np.median(y[~on_test])).reshape(6, 20).mean(1)
    assert list(constant["errors"].values()) == pytest.approx(errors)
    assert constant["p90_error"] == pytest.approx(np.percentile(errors, 90))


@settings(max_examples=20)
@given(seed=st.integers(0, 99), by_user=st.booleans(), validation=st.sampled_from([0, 0.3]))
def test_a_given_split_is_kept_and_validation_comes_out_of_its_training_side(
    seed, by_user, validation
):
    is_test = (OWNERS % 4 == 0) if by_user else np.random.default_rng(seed).random(240) < 0.3
    data = fr.Federation.from_arrays(
        X, X[:, 0] > 0, OWNERS, split=np.where(is_test, "test", "train")
    )
    sides, rows = split_data(data, Settings(seed=seed, validation_fraction=validation)), {}
    for name, side in sides.items():
        rows[name], sizes = side.example_range.rows(
            data, side.users, user_keys(data.users[side.users])
        )
        assert np.array_equal(OWNERS[rows[name]], np.repeat(side.users, side.sizes))
        assert np.array_equal(sizes, side.sizes)
    assert sorted(rows["test"]) == np.flatnonzero(is_test).tolist()
    assert sorted([*rows["train"], *rows["validation"]]) == np.flatnonzero(~is_test).tolist()
    assert len(rows["validation"]) / (~is_test).sum() == pytest.approx(validation, abs=0.05)
    shared = set(sides["train"].users) & set(sides["validation"].users)
    assert bool(shared) == bool(validation and not by_user)


def test_a_run_is_scored_on_the_given_test_rows_unless_told_otherwise():
    is_test, y = np.arange(240) % 20 < 3, X[:, 0] > X[:, 1]
    data = fr.Federation.from_arrays(X, y, OWNERS, split=np.where(is_test, "test", "train"))
    result = quietly(data, split="auto")
    errors = (result.predict(X) != y)[is_test].reshape(12, 3).mean(1)
    assert result.users["error"][result.users["split"] == "test"] == pytest.approx(errors)
    assert set(quietly(data, split="auto", test_fraction=0.5).users["examples"]) == {10}
    with pytest.raises(fr.InputError, match="no split of its own"):
        quietly(random_federation([9] * 8), split="given")
