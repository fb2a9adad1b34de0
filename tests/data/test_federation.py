import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedrobust as fr
from fedrobust.data.scaling import fit_scaling, pixel_totals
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
        ([[1], [2]], [0.5, 1], ["a", "b"], "label 0.5"),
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
        split_users(100, Settings(rounds=1, users_per_round=1, **options))
        for options in ({}, {"validation_fraction": 0.2}, {"seed": 1})
    )
    assert [(tuned == side).sum() for side in ("train", "validation", "test")] == [30, 20, 50]
    assert np.array_equal(plain == "test", tuned == "test")
    assert not np.array_equal(plain, other)


def test_scaling_is_the_papers_and_does_not_care_which_way_the_ink_goes():
    images = np.random.default_rng(0).integers(150, 256, (40, 3, 3), np.uint8)
    images[0], images[1] = 0, 255

    def scaled(pixels):
        data = fr.Federation.from_arrays(pixels, np.zeros(40), np.arange(40) // 10)
        return fit_scaling([pixel_totals(data, np.array(part)) for part in ([0], [1, 2, 3])])(
            pixels
        )

    mean = images.mean(axis=0)
    assert scaled(images) == pytest.approx((images - mean) / mean, abs=1e-6)
    assert scaled(255 - images) == pytest.approx(-scaled(images), abs=1e-6)
