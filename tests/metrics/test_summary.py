"""Summaries of users' errors."""

import numpy as np
import pytest

from fedrobust.metrics.summary import error_statistics
from tests.support.data import random_federation
from tests.support.runs import quietly


@pytest.mark.parametrize(
    ("users", "worst_decile"), [(1, 1), (10, 10), (11, 10.5), (30, 29), (31, 29.5), (200, 190.5)]
)
def test_the_statistics_of_the_errors_one_to_n(users, worst_decile):
    """The worst tenth is rounded up to whole users."""
    errors = np.random.default_rng(0).permutation(users) + 1.0
    assert error_statistics(errors) == pytest.approx(
        {
            "mean_error": (users + 1) / 2,
            "p10_error": 1 + 0.1 * (users - 1),
            "p90_error": 1 + 0.9 * (users - 1),
            "worst_decile_error": worst_decile,
        }
    )


def test_a_runs_worst_decile_is_the_plain_mean_of_its_worst_test_users():
    result = quietly(random_federation(range(5, 105)))
    errors = sorted(result.users["error"][result.users["split"] == "test"])
    assert len(errors) == 50
    assert result.summary["worst_decile_error"] == pytest.approx(sum(errors[45:]) / 5)
    assert result.summary["p90_error"] < result.summary["worst_decile_error"] < errors[-1]
