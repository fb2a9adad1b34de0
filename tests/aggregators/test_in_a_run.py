"""Names, noise, buffers and warnings: what a run adds to a rule."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from flwr.serverapp import strategy as stock
from scipy import stats

import fedrobust as fr
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.simulation.plan import Plan
from fedrobust.simulation.strategies import describe
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

DATA = random_federation([9] * 8)


def cohort_of(users, round=1):
    return fr.Cohort(range(users), [5] * users, np.ones(users), round)


def running(rule, users=4, seed=0):
    return RunningRule(rule, fr.Population(np.arange(users), np.full(users, 5)), seed)


class Private(fr.FedAvg):
    def __init__(self, value):
        self._value = value


class Renamed(fr.FedAvg):
    def __init__(self, value):
        self.limits = [value]


def clipped(strategy):
    return stock.DifferentialPrivacyServerSideFixedClipping(strategy, 1.0, 1.0, 4)


def test_different_methods_have_different_names_and_equal_ones_the_same():
    def names():
        values = [1, 2, [1, 2], [1, 3], {"a": 1}, {"a": 2}, np.arange(99), np.arange(98)]
        values += [lambda x: x**2, lambda x: x**3, np.float32(3), np.float32(4)]
        rules = [*map(Private, values), Renamed(1), Renamed(2)]
        rules += map(clipped, [stock.FedAvg(), stock.FedMedian(), stock.FedAvg(0.5)])
        rules += map(fr.RobustFedAvg, ["fedavg", "tilted", "tilted:tilt=2"])
        rules += [fr.RobustFedAvg(**it) for it in ({}, {"server_lr": 2}, {"fraction_train": 0.5})]
        return [describe(rule) for rule in rules]

    assert len(set(names())) == len(names())
    assert names() == names()


def test_two_classes_of_one_name_both_run():
    first = type("Mine", (fr.Aggregator,), {"weights": lambda _, it: it.sizes})
    second = type("Mine", (fr.Aggregator,), {"weights": lambda _, it: it.losses})
    assert [run.label for run in Plan([first(), second()], [0], {}).runs("mlp", False)] == [
        "Mine",
        "Mine #2",
    ]


class Noisy(fr.Aggregator):
    def setup(self, population):
        self.offset = random.random()

    def weights(self, cohort):
        return self.offset + np.random.random(len(cohort.users))  # noqa: NPY002

    def combine(self, updates, weights, cohort):
        return weights @ updates + 0.01 * torch.randn(updates.shape[1]).numpy()


def test_noise_follows_the_seed_and_round_and_spares_the_callers_generators():
    def drawn(seed, round):
        rule, cohort = running(Noisy(), seed=seed), cohort_of(4, round)
        return np.r_[rule.weights(cohort), rule.combine(np.zeros((4, 2)), np.ones(4), cohort)]

    def generators():
        numpy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), numpy[1].tolist(), numpy[2], torch.get_rng_state().tolist()

    before = generators()
    assert np.array_equal(drawn(0, 1), drawn(0, 1))
    assert (drawn(0, 1) != drawn(1, 1)).all()
    assert (drawn(0, 1) != drawn(0, 2)).all()
    assert generators() == before


def test_a_noisy_rule_resumes_bit_for_bit(tmp_path, no_report):
    for rounds in (2, 4):
        resumed = quietly(DATA, aggregator=Noisy(), rounds=rounds, out=tmp_path, resume=True)
    assert np.array_equal(
        flat(resumed.model), flat(quietly(DATA, "linear", Noisy(), rounds=4).model)
    )


def test_rules_need_no_torch():
    script = "import sys, fedrobust as fr; fr.check_aggregator(type('A', (fr.FedAvg,), {})())"
    subprocess.run(
        [sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)"], check=True
    )


@pytest.mark.parametrize(
    ("rule", "oracle"),
    [
        (fr.Median(), np.median),
        (fr.TrimmedMean(trim=0.3), lambda rows, axis: stats.trim_mean(rows, 0.3, axis)),
        (fr.QFedAvg(), np.mean),
        (fr.Tilted(), np.mean),
        (Noisy(), np.median),
        (type("Own", (fr.QFedAvg,), {"combine": Noisy.combine})(), np.median),
    ],
)
def test_buffers_are_combined_as_the_rule_says(rule, oracle):
    changes = np.random.default_rng(0).standard_cauchy((8, 5))
    combine = running(rule, 8).combine_buffers
    assert combine(changes, np.ones(8), cohort_of(8)) == pytest.approx(oracle(changes, axis=0))
    assert combine(changes[:, :0], np.arange(1.0, 9), cohort_of(8)).shape == (0,)


def test_the_trimmed_mean_trims_among_few_users_unless_it_began_without():
    rule, updates = running(fr.TrimmedMean()), np.array([[1e9], [1.0], [2.0], [-5.0]])
    assert rule.combine(updates, np.ones(4), cohort_of(4)) == pytest.approx([1.5])
    rule.restore({})  # a checkpoint of format 1
    assert rule.combine(updates, np.ones(4), cohort_of(4)) == pytest.approx(updates.mean(0))


def test_a_trimmed_mean_that_cannot_trim_is_refused_or_said(capsys):
    with pytest.raises(fr.InputError, match="can trim nobody in a cohort of 2"):
        quietly(DATA, aggregator="trimmed-mean", users_per_round=2)
    quietly(DATA, aggregator="trimmed-mean")
    assert "trimmed nobody" not in capsys.readouterr().err
    quietly(DATA, aggregator="trimmed-mean", user_dropout=0.5, rounds=6)
    assert "trimmed nobody" in capsys.readouterr().err


def test_a_vanishing_step_is_said_once_with_its_factor(capsys):
    start = flat(quietly(DATA, rounds=1, server_lr=1e-30).model)
    full, shrunk = (
        np.linalg.norm(flat(quietly(DATA, aggregator=rule, rounds=1).model) - start)
        for rule in (
            type("Full", (fr.QFedAvg,), {"combine": fr.FedAvg.combine})(500),
            "qfedavg:q=500",
        )
    )
    said = capsys.readouterr().err.partition("averaged 1/")[2]
    assert int(said.split()[0].replace(",", "")) == pytest.approx(full / shrunk, abs=1)
    fr.sweep(DATA, "linear", ["qfedavg:q=500", "qfedavg:q=0.1"], seeds=[0, 1], rounds=2, workers=0)
    assert capsys.readouterr().err.count("of FedAvg's") == 1
