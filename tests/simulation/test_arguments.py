"""Unusual but sound arguments work, and bad ones are refused before any training."""

import threading

import numpy as np
import pytest
import torch

import fedrobust as fr
from tests.support.data import random_federation
from tests.support.runs import quietly

DATA = random_federation([6] * 8)
pytestmark = pytest.mark.usefixtures("no_kernels", "no_report")


class Locked(fr.FedAvg):
    def __init__(self):
        self.lock = threading.Lock()


class BreaksAfterThree(fr.FedAvg):
    def combine(self, updates, weights, cohort):
        return weights @ updates * (np.nan if cohort.round > 3 else 1)


def sweep(strategies, **options):
    return fr.sweep(DATA, "linear", strategies, **{"rounds": 3, "progress": False} | options)


@pytest.mark.parametrize(
    ("strategies", "options", "message"),
    [
        (["fedavg"], {"callbacks": ["x"]}, "callbacks must be functions"),
        (["tilted"], {"vary": "tilt"}, "vary must map"),
        (["fedavg"], {"out": 3}, "out must be the path"),
        (["tilted:tilt={[1]}"], {}, "tilt must be"),
        (["tilted:tilt=1,tilt=2"], {}, "tilt is given twice"),
        (["fedavg:label=tilted", "tilted"], {}, "two strategies have the label"),
        ([Locked(), "tilted"], {}, "needs a copy of Locked"),
    ],
)
def test_a_bad_argument_is_named(strategies, options, message):
    with pytest.raises(fr.InputError, match=message):
        sweep(strategies, **options)


@pytest.mark.parametrize(("answer", "rounds"), [(torch.tensor(1.0) > 0, 1), (np.True_, 1), (7, 3)])
def test_only_a_truth_value_ends_a_run(answer, rounds):
    assert quietly(DATA, callbacks=[lambda _: answer]).summary["rounds"] == rounds


def test_a_preset_tunes_a_rule_however_it_is_written_and_a_label_stays_as_typed():
    (result,) = sweep(["MinMax(steps=3,label=1.10)"], preset="best", augment=0).results
    assert "regularization=0.12" in result.summary["aggregator"]
    assert result.summary["strategy"] == "1.10"


def test_values_can_be_added_to_a_labelled_strategy(tmp_path):
    sweep({"t": "tilted"}, out=tmp_path)
    results, _ = sweep({"t": "tilted"}, vary={"tilt": [1.0, 2.0]}, out=tmp_path)
    assert [result.summary["strategy"] for result in results] == ["t", "t:tilt=2.0"]


@pytest.mark.parametrize("lengths", [(3, 12, 3), (12, 3)])
def test_a_run_that_diverged_can_be_shortened(lengths, tmp_path):
    for rounds in lengths:
        outcome = sweep([BreaksAfterThree(), "fedavg:rounds=3"], rounds=rounds, out=tmp_path)
        assert (len(outcome.results), len(outcome.failures)) == ((2, 0) if rounds == 3 else (1, 1))
