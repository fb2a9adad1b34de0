"""What a model is given."""

import numpy as np
import pytest
import torch
from torch import nn

import fedrobust as fr
from tests.support.runs import flat, quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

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


@pytest.mark.parametrize("rule", ["median", "trimmed-mean:trim=0.2"])
def test_a_rule_that_resists_a_corrupt_user_keeps_them_out_of_the_buffers(rule):
    y, model = X[:, 0] > 0, nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2))
    corrupt = OWNERS[~on_test_side(quietly(fr.Federation.from_arrays(X, y, OWNERS)))][0] == OWNERS
    data = fr.Federation.from_arrays(X + 1000 * corrupt[:, None], y, OWNERS)
    robust, plain = (
        quietly(data, model, rule, users_per_round=6, buffers=it) for it in ("auto", "mean")
    )
    assert robust.model[0].running_mean.abs().max() < 1 < plain.model[0].running_mean.min()
