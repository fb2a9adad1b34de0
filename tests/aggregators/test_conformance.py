import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedrobust as fr
from fedrobust.aggregators.registry import AGGREGATORS
from fedrobust.simulation.strategies import StrategySpec

SPECS = [
    *(f"{name}:weighting={weighting}" for name in AGGREGATORS for weighting in ("size", "equal")),
    "superquantile:variant=filter",
    "superquantile:smoothing=0.1",
    "superquantile:theta=1e-6",
    "extremile:smoothing=0.5",
    "exponential:rate=500,smoothing=1e-3",
    "tilted:tilt=-3",
    "qfedavg:q=10",
    "trimmed-mean:weighting=size,trim=0.3",
]


@pytest.mark.parametrize("spec", SPECS)
def test_every_built_in_conforms(spec):
    for seed in range(3):
        fr.check_aggregator(StrategySpec(spec).build().strategy, seed)


@given(
    st.sampled_from(SPECS),
    st.lists(
        st.tuples(st.floats(0, 2.0**100, width=32), st.integers(1, 10**6)), min_size=1, max_size=9
    ),
)
def test_weights_lie_on_the_simplex(spec, users):
    losses, sizes = zip(*users, strict=True)
    weights = (
        StrategySpec(spec)
        .build()
        .strategy.weights(fr.Cohort(range(len(users)), sizes, losses, round=1))
    )
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)


def rule_with(weights, **members):
    return type("Faulty", (fr.Aggregator,), {"weights": weights, **members})()


def counting(self, cohort):
    self.calls = getattr(self, "calls", 0) + 1
    return cohort.sizes**self.calls


def noting(self, cohort):
    self.state["seen"] = dict.fromkeys(cohort.users, 1)
    return cohort.sizes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("rule", "check"),
    [
        (rule_with(lambda _, cohort: cohort.losses - 1), "valid weights"),
        (rule_with(lambda _, cohort: np.sort(cohort.losses)), "order independence"),
        (
            rule_with(lambda _, it: it.sizes, combine=lambda _, rows, *__: rows[0]),
            "order independence",
        ),
        (rule_with(lambda _, cohort: 1 + cohort.losses.argsort().argsort()), "ties"),
        (rule_with(lambda _, cohort: cohort.losses), "one user"),
        (rule_with(lambda _, cohort: np.exp(cohort.losses)), "huge losses"),
        (rule_with(counting), "resume: keep calls in self.state"),
        (rule_with(noting), r"resume: keep state\['seen'\]"),
    ],
)
def test_each_check_catches_its_fault(rule, check):
    with pytest.raises(AssertionError, match=f"Faulty fails the check of {check}"):
        fr.check_aggregator(rule)
