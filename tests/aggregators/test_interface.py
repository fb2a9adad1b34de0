from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fedrobust as fr
from fedrobust.aggregators.registry import AGGREGATORS
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.simulation.naming import describe
from fedrobust.simulation.strategies import StrategySpec
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

DATA = random_federation([1, 9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11])
COHORT = fr.Cohort(users=[1, 2], sizes=[3, 4], losses=[0.5, 0.7], round=7)


def parse_spec(text):
    return StrategySpec(text).build().strategy


def normalized_weights(rule, cohort):
    return RunningRule(rule, fr.Population(cohort.users, cohort.sizes)).weights(cohort)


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


def test_combine_gets_each_users_own_update():
    class Spelled(fr.Superquantile):
        def combine(self, updates, weights, cohort):
            assert (
                len(updates) == len(cohort.users) == len(cohort.losses) == np.count_nonzero(weights)
            )
            return sum(weight * update for weight, update in zip(weights, updates, strict=True))

        def combine_buffers(self, changes, weights, cohort):
            return weights @ changes

    normalised = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))
    for model in ("mlp", nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)), normalised):
        ours, summed = (
            quietly(DATA, model, rule(0.3)).model for rule in (Spelled, fr.Superquantile)
        )
        torch.testing.assert_close(ours.state_dict(), summed.state_dict())


def test_an_error_in_a_rule_surfaces_once_with_its_round_and_line():
    class Faulty(fr.Aggregator):
        def weights(self, cohort):
            return cohort.sizes * (1 // (2 - cohort.round))

    with pytest.raises(
        fr.FedrobustError, match=r"(?s)Faulty.weights failed in round 2.*1 // "
    ) as caught:
        quietly(DATA, aggregator=Faulty())
    assert str(caught.value).count("ZeroDivisionError") == 1
    assert caught.value.__cause__ is None


def test_state_made_in_the_constructor_is_reset_for_each_run():
    class Counting(fr.Aggregator):
        def __init__(self):
            self.state = {"calls": 0}

        def weights(self, cohort):
            self.state["calls"] += 1
            return cohort.sizes ** self.state["calls"]

    rule = Counting()
    first, second = (quietly(DATA, aggregator=rule) for _ in range(2))
    assert np.array_equal(flat(first.model), flat(second.model))
    assert rule.state == {"calls": 3}


@pytest.mark.parametrize("name", AGGREGATORS)
def test_every_built_in_trains_batchnorm_and_dropout_under_server_adam(name):
    torch.manual_seed(0)
    data = replace(random_federation([20] * 8), user_groups=np.array(["a", "b"] * 4))
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Dropout(0.1), nn.Linear(6, 3))
    options = {"batch_size": 20, "server_optimizer": "adam", "server_lr": 0.1, "rounds": 15}
    rounds = []
    result = quietly(data, model, name, callbacks=[rounds.append], **options)
    counter = result.model[0].num_batches_tracked
    assert (counter.dtype, counter) == (torch.int64, 15)

    # After one round, the statistics are exactly the users' own, mixed by the round's weights.
    first = quietly(data, model, name, **options | {"rounds": 1})
    trained = result.users["split"] == "train"
    assert result.users["loss"][trained].mean() < first.users["loss"][trained].mean() / 2
    by_user = data.features.reshape(8, 20, 6)[first.weights["user"]]
    shares, layer = first.weights["weight"], rounds[0].model[0]
    for statistic, own in (
        (layer.running_mean, by_user.mean(1)),
        (layer.running_var, by_user.var(1, ddof=1)),
    ):
        # Of four users, the median and the trimmed mean both average the middle two.
        is_robust = name in ("median", "trimmed-mean")
        wanted = np.median(own[shares > 0], axis=0) if is_robust else shares @ own
        assert statistic.numpy() == pytest.approx(wanted, abs=1e-5)
