"""What a model is given, and which rows it is tested on."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedrobust as fr
from fedrobust._util.randomness import user_keys
from fedrobust.data.split import split_data
from fedrobust.settings import Settings
from tests.helpers import flat, quietly, random_federation

RANDOM = np.random.default_rng(0)
X, OWNERS = RANDOM.normal(size=(240, 6)), np.arange(240) // 20


def on_test_side(result):
    return np.isin(OWNERS, result.users["user"][result.users["split"] == "test"])


@pytest.mark.parametrize("y", [X[:, :3].argmax(1), X[:, 0] - X[:, 1]], ids=["classes", "amounts"])
def test_a_built_in_model_gives_the_same_run_in_any_units(y):
    raw = X * [300, 0.02, 5, 1, 1, 1] + [900, 0.1, 20, 0, 0, 0]
    unit, origin = (500, 3000) if y.dtype.kind == "f" else (1, 0)
    plain = quietly(fr.Federation.from_arrays(X, y, OWNERS))
    result = quietly(fr.Federation.from_arrays(raw, y * unit + origin, OWNERS))
    assert flat(result.model) == pytest.approx(flat(plain.model), abs=1e-4)
    assert result.predict(raw) == pytest.approx(plain.predict(X) * unit + origin, rel=1e-4)
    training = raw[~on_test_side(result)]
    assert result.scaling(raw) == pytest.approx(
        (raw - training.mean(0)) / training.std(0), abs=1e-4
    )


def test_a_feature_that_is_seldom_set_is_not_stretched():
    x = np.c_[X[:, :5], 0.5 * (np.arange(240) % 20 == 0)]
    inputs = quietly(fr.Federation.from_arrays(x, X[:, 0] > 0, OWNERS)).scaling(x)
    assert np.ptp(inputs[:, 5]) == pytest.approx(1)


def test_a_feature_that_float32_cannot_resolve_is_refused():
    x = X * 500 + [0, 0, 1.7e9, 0, 0, 0]
    with pytest.raises(fr.InputError, match="feature 2 varies too little"):
        quietly(fr.Federation.from_arrays(x, X[:, 0] > 0, OWNERS))


@pytest.mark.parametrize(
    ("x", "scaling", "is_untouched"),
    [
        (X * 9 + 50, "auto", True),
        (X * 9 + 50, "standard", False),
        ((X * 9 + 50).astype(np.uint8), "auto", False),
        ((X * 9 + 50).astype(np.uint8), "none", True),
    ],
)
def test_ones_own_model_can_have_its_inputs_untouched(x, scaling, is_untouched):
    seen, model = [], nn.Linear(6, 2)
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].tolist()))
    quietly(fr.Federation.from_arrays(x, X[:, 0] > 0, OWNERS), model, scaling=scaling, lr=1e-4)
    assert np.isin(seen[-240:], x.astype(np.float32)).all() == is_untouched


def test_attacks_measure_arrays_in_their_own_units():
    errors = [
        quietly(
            fr.Federation.from_arrays(X * unit, X[:, 0] > 0, OWNERS),
            attacks=[attack := f"fgsm:epsilon={0.2 * unit}"],
        ).users[f"error under {attack}"]
        for unit in (1, 128)
    ]
    assert np.array_equal(*errors, equal_nan=True)
    assert np.nanmean(errors[0]) > 0.2


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_images_give_the_same_run_in_either_axis_order(dtype):
    last = np.random.default_rng(0).integers(256, size=(240, 16, 16, 3)).astype(dtype)
    first = np.ascontiguousarray(last.transpose(0, 3, 1, 2))
    ours, wanted = (
        quietly(fr.Federation.from_arrays(x, X[:, 0] > 0, OWNERS), None, rounds=1)
        for x in (last, first)
    )
    assert isinstance(ours.model[0], nn.Conv2d)
    assert torch.equal(ours.outputs(last), wanted.outputs(first))
    own = nn.Sequential(nn.Linear(3, 1), nn.Flatten(), nn.Linear(256, 2))
    with pytest.raises(fr.InputError, match="augment needs images of shape"):
        quietly(fr.Federation.from_arrays(last, X[:, 0] > 0, OWNERS), own, augment=0.1)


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


@pytest.mark.parametrize("rule", ["median", "trimmed-mean:trim=0.2"])
def test_a_rule_that_resists_a_corrupt_user_keeps_them_out_of_the_buffers(rule):
    y, model = X[:, 0] > 0, nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2))
    corrupt = OWNERS[~on_test_side(quietly(fr.Federation.from_arrays(X, y, OWNERS)))][0] == OWNERS
    data = fr.Federation.from_arrays(X + 1000 * corrupt[:, None], y, OWNERS)
    robust, plain = (
        quietly(data, model, rule, users_per_round=6, buffers=it) for it in ("auto", "mean")
    )
    assert robust.model[0].running_mean.abs().max() < 1 < plain.model[0].running_mean.min()


@pytest.mark.parametrize("marker", ["__init__.py", "README"])
def test_a_model_file_may_import_from_its_package(tmp_path, marker):
    (package := tmp_path / f"nets_{len(marker)}").mkdir()
    (package / marker).touch()
    (package / "parts.py").write_text("WIDTH = 7\n")
    source = "from torch import nn\nfrom .parts import WIDTH\nbuild = lambda: nn.Linear(6, WIDTH)\n"
    (package / "net.py").write_text(source)
    assert quietly(random_federation([9] * 8), f"{package}/net.py:build").model.out_features == 7
    (package / "parts.py").write_text("WIDTH = 11\n")
    assert quietly(random_federation([9] * 8), f"{package}/net.py:build").model.out_features == 11


def test_the_linear_model_learns_that_a_class_is_rare():
    result = quietly(fr.Federation.from_arrays(X, X[:, 0] > 1.2, OWNERS), rounds=100, lr=0.5)
    assert result.summary["mean_error"] < result.summary["constant"]["mean_error"] / 2
