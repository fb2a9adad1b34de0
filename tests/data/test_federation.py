import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, TensorDataset

import fedrobust as fr
from fedrobust.data.scaling import PIXELS, ScalingKind, fit_scaling, take_totals
from fedrobust.data.split import split_users
from fedrobust.settings import Settings


@given(st.lists(st.sampled_from(["7", "007", "b", "é"]), min_size=1, max_size=40))
def test_each_user_gets_their_rows_in_order(owners):
    data = fr.Federation.from_arrays(np.arange(len(owners))[:, None], [0] * len(owners), owners)
    assert data.users.tolist() == sorted(set(owners))
    for position, user in enumerate(data.users):
        theirs = [row for row, owner in enumerate(owners) if owner == user]
        assert data.features[data.rows(np.array([position])), 0].tolist() == theirs
        assert data.select(np.array([position])).features[:, 0].tolist() == theirs


@pytest.mark.parametrize(
    ("x", "y", "users", "message"),
    [
        ([[1], [np.inf]], [0, 1], ["a", "b"], r"row 1 \(user b\) has a NaN or infinite"),
        ([[1], [2]], [0, -1], ["a", "b"], r"row 1 \(user b\) has label -1"),
        ([[1], [2]], [0.5, np.nan], ["a", "b"], r"user b\) has label nan"),
        ([[1], [2]], [0, 10**9], ["a", "b"], "from 0 to 99,999"),
        ([[1], [2]], [0, 1], ["a", None], "row 1 has no user"),
        ([[1], [2]], [0], ["a", "b"], "one entry for each of the 2 rows"),
        ([["x"], ["y"]], [0, 1], ["a", "b"], "numeric"),
        ([], [], [], "one example a row"),
    ],
)
def test_bad_arrays_are_named(x, y, users, message):
    with pytest.raises(fr.InputError, match=message):
        fr.Federation.from_arrays(x, y, users)


def test_validation_users_leave_the_test_side_alone():
    plain, tuned, other = (
        split_users(np.ones(100), Settings(**options))
        for options in ({}, {"validation_fraction": 0.2}, {"seed": 1})
    )
    assert [len(side.users) for side in tuned.values()] == [30, 20, 50]
    assert np.array_equal(plain["test"].users, tuned["test"].users)
    assert not np.array_equal(plain["test"].users, other["test"].users)


def test_scaling_is_the_papers_and_does_not_care_which_way_the_ink_goes():
    images = np.random.default_rng(0).integers(150, 256, (40, 3, 3), np.uint8)
    images[0], images[1] = 0, 255

    def scaled(pixels):
        data = fr.Federation.from_arrays(pixels, np.zeros(40), np.arange(40) // 10)
        parts = [take_totals(data, [data.rows(np.array(part))]) for part in ([0], [1, 2, 3])]
        return fit_scaling(ScalingKind(PIXELS), (3, 3), parts)(pixels)

    mean = images.mean(axis=0)
    assert scaled(images) == pytest.approx((images - mean) / mean, abs=1e-6)
    assert scaled(255 - images) == pytest.approx(-scaled(images), abs=1e-6)


def test_per_user_datasets_of_tuples_or_of_dicts_with_pictures():
    images = np.random.default_rng(0).integers(0, 256, (5, 3, 4, 6), np.uint8)
    labels, owners = np.array([0, 1, 2, 1, 0]), np.array([0, 0, 1, 1, 1])
    wanted = fr.Federation.from_arrays(images, labels, owners).fingerprint
    whole = TensorDataset(torch.from_numpy(images), torch.from_numpy(labels))
    assert (
        fr.Federation.from_datasets([Subset(whole, [0, 1]), Subset(whole, [2, 3, 4])]).fingerprint
        == wanted
    )

    items = [
        {"img": Image.fromarray(x.transpose(1, 2, 0)), "label": y}
        for x, y in zip(images, labels, strict=True)
    ]
    by_user = {1: items[2:], 0: items[:2]}
    assert fr.Federation.from_datasets(by_user, x="img", y="label").fingerprint == wanted
    with pytest.raises(fr.InputError, match="its keys are img, label"):
        fr.Federation.from_datasets(by_user)
    with pytest.raises(fr.InputError, match=r"user b has an example of shape \(3,\)"):
        fr.Federation.from_datasets({"a": [([1, 2], 0)], "b": [([1, 2, 3], 0)]})


def test_whole_floats_are_classes_only_if_they_look_it():
    def task(y, **options):
        return fr.Federation.from_arrays(np.zeros((3, 1)), y, [0, 0, 1], **options).task

    assert task([0.0, 1.0, 1.0]) == task([5, 9, 120]) == "classification"
    assert task([0.5, 1, 2]) == task([5, 9, 120], task="regression") == "regression"
    with pytest.raises(fr.InputError, match="pass task="):
        task([5.0, 9.0, 120.0])


def test_data_past_the_limits_is_refused_before_it_is_copied():
    huge = np.broadcast_to(np.float64(0), (4, 10**12))
    with pytest.raises(fr.InputError, match="half of this machine's memory"):
        fr.Federation.from_arrays(huge, [0, 1, 0, 1], [0, 0, 1, 1])
    rows = np.broadcast_to(0, 10**9)
    with pytest.raises(fr.InputError, match="over the limit of 200,000,000"):
        fr.Federation.from_arrays(rows[:, None], rows, rows)
