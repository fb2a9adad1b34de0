import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedrobust.minmax import project_simplex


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
