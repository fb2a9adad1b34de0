"""Summaries of users' errors."""

import json

import numpy as np
import pytest

from fedrobust.metrics.catalog import built_in
from fedrobust.metrics.summary import error_statistics, metric_statistics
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


@pytest.mark.parametrize(
    ("name", "tail", "worst_decile", "worst"), [("error", 10, 10.5, 11), ("auc", 2, 1.5, 1)]
)
def test_the_tail_is_the_bad_end_of_the_defined_values(name, tail, worst_decile, worst):
    values = np.random.default_rng(0).permutation([*range(1, 12), np.nan, np.nan])
    assert metric_statistics(values, built_in(name)) == {
        **{"mean": 6, "p10": 2, "p90": 10, "users": 11, "undefined": 2},
        **{"tail": tail, "worst_decile": worst_decile, "worst": worst},
        **{"higher_is_better": name == "auc", "is_share": True},
    }


@pytest.mark.parametrize(
    ("values", "p10"), [([], None), ([np.nan], None), ([np.inf], None), ([1, 1, np.inf], 1)]
)
def test_statistics_are_valid_json(values, p10):
    statistics = metric_statistics(np.array(values), built_in("perplexity"))
    assert json.loads(json.dumps(statistics, allow_nan=False))["p10"] == p10
    assert statistics["mean"] is statistics["worst"] is None
