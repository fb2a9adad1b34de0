import numpy as np
import pytest

import fedrobust as fr
from fedrobust.aggregators.base import normalized_weights
from fedrobust.aggregators.spec import describe, parse_spec

COHORT = fr.Cohort(users=[1, 2], sizes=[3, 4], losses=[0.5, 0.7], round=7)


class Fixed(fr.Aggregator):
    def __init__(self, answer):
        self.answer = answer

    def weights(self, cohort):
        return self.answer


def test_weights_on_any_scale_are_normalised():
    assert normalized_weights(Fixed([1e308, 1e308]), COHORT).tolist() == [0.5, 0.5]
    assert normalized_weights(Fixed([False, True]), COHORT).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ([1], "shape"),
        (None, "shape"),
        ([1, np.nan], "NaN"),
        ([1, -1], "negative"),
        ([0, 0], "zeros"),
    ],
)
def test_bad_weights_name_the_rule_and_the_round(answer, problem):
    with pytest.raises(fr.InputError, match=f"Fixed.weights returned .*{problem}.* round 7"):
        normalized_weights(Fixed(answer), COHORT)


@pytest.mark.parametrize(
    "rule", [fr.FedAvg("equal"), fr.Superquantile(0.1), fr.MinMax(2.0, steps=5, step_size=1)]
)
def test_a_built_in_survives_the_trip_through_text(rule):
    assert parse_spec(describe(rule)) == rule


def test_a_rule_from_a_file_takes_parameters(tmp_path):
    (tmp_path / "rule.py").write_text(
        "import fedrobust as fr\n"
        "class Power(fr.Aggregator):\n"
        "    def __init__(self, q=1): self.q = q\n"
        "    def weights(self, cohort): return cohort.sizes ** self.q\n"
    )
    assert parse_spec(f"{tmp_path}/rule.py:Power:q=2").weights(COHORT).tolist() == [9, 16]
    with pytest.raises(fr.InputError, match="named Missing"):
        parse_spec(f"{tmp_path}/rule.py:Missing")
