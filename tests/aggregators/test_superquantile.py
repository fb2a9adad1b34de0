import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import fedrobust as fr


def cohort_of(sizes, losses):
    return fr.Cohort(users=range(len(sizes)), sizes=sizes, losses=losses, round=1)


@given(
    users=st.integers(1, 60),
    theta=st.floats(0.01, 1),
    weighting=st.sampled_from(["size", "equal"]),
    tied=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_matches_the_linear_program(users, theta, weighting, tied, seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 400, users)
    losses = random.integers(0, 4, users) if tied else random.permutation(users) / 10
    caps = (sizes / sizes.sum() if weighting == "size" else np.full(users, 1 / users)) / theta
    best = linprog(-losses, A_eq=np.ones((1, users)), b_eq=[1], bounds=[(0, cap) for cap in caps])

    weights = fr.Superquantile(theta, weighting).weights(cohort_of(sizes, losses))

    assert weights.sum() == pytest.approx(1)
    assert ((weights >= 0) & (weights <= caps + 1e-12)).all()
    assert weights @ losses == pytest.approx(-best.fun, abs=1e-6)
    if not tied:
        assert weights == pytest.approx(best.x, abs=1e-6)


def test_users_tied_at_the_boundary_share_by_size():
    weights = fr.Superquantile(0.5).weights(cohort_of([2, 1, 3, 2], [9, 5, 5, 1]))
    assert weights.tolist() == [0.5, 0.125, 0.375, 0]
