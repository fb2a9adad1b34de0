import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedrobust.minmax import project_ball, project_box, project_simplex


@given(st.lists(st.floats(-50, 50), min_size=1, max_size=30))
def test_no_corner_of_the_simplex_leads_closer_to_the_point(values):
    point = np.array(values)
    projected = project_simplex(point)
    assert projected.min() >= 0
    assert np.isclose(projected.sum(), 1)
    towards_corners = np.eye(len(point)) - projected
    assert (towards_corners @ (point - projected)).max() < 1e-9


def test_huge_entries_keep_the_sum():
    assert project_simplex(np.array([1e300, 1e300, -1e300])).tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("seed", range(3))
def test_each_projection_of_an_array_or_a_tensor_is_the_solvers(kind, seed):
    point, metric = np.random.default_rng(seed).uniform([-2, 0.1], [2, 1], (6, 2)).T
    z = cp.Variable(6)
    for ours, limits, scale in (
        (project_simplex(kind(point)), [z >= 0, cp.sum(z) == 1], 1),
        (project_simplex(kind(point), kind(metric)), [z >= 0, cp.sum(z) == 1], metric**-0.5),
        (project_box(kind(point), kind(-metric), 0.5), [z >= -metric, z <= 0.5], 1),
        (project_ball(kind(point), 1.5, kind(metric)), [cp.norm(z - metric) <= 1.5], 1),
        (project_ball(kind(point), 50), [], 1),
    ):
        cp.Problem(cp.Minimize(cp.sum_squares(cp.multiply(scale, z - point))), limits).solve(
            cp.CLARABEL
        )
        assert isinstance(ours, type(kind(point)))
        assert ours.tolist() == pytest.approx(z.value, abs=1e-4)
