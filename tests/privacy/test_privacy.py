"""The accounting against published values, and the mechanism against its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedrobust as fr
from fedrobust.data.scaling import Scaling
from fedrobust.data.split import ExampleRange
from fedrobust.models.matching import Match
from fedrobust.models.state import read_state
from fedrobust.privacy.accounting import Mechanism
from fedrobust.privacy.quantile import FIRST_THRESHOLD, next_threshold, noisy_share
from fedrobust.training.local_step import LocalStep
from fedrobust.training.local_users import Assignment
from fedrobust.training.paths import select
from fedrobust.training.paths.compiled.dealt import DealtPath
from fedrobust.training.paths.fused.gpu.path import TritonPath
from fedrobust.training.requests import LocalWork, Plan, UpdateTransform
from fedrobust.training.trainer import Trainer, TrainerSetup
from fedrobust.training.updates import train_cohort
from tests.algorithms.test_oracles import PATHS, network, use_path
from tests.support.data import random_federation
from tests.support.runs import flat, quietly


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "delta", "published"),
    [
        (1.3, 0.0025, 6000, 1e-5, 0.7242234),  # TensorFlow Privacy's tests
        (1.0, 0.001, 30_000, 1e-7, 1.4154988),
        (1.5, 0.04, 2250, 1e-5, 7.329),  # Opacus's
    ],
)
def test_epsilon_is_the_published_value(noise, rate, rounds, delta, published):
    assert Mechanism(noise, rate, delta).epsilon(rounds) == pytest.approx(published, abs=1e-3)


def test_the_sum_and_the_count_together_cost_what_the_whole_noise_does():
    import dp_accounting as dp

    mechanism = Mechanism(1.2, 1.0, 1e-5)
    both = dp.ComposedDpEvent(list(map(dp.GaussianDpEvent, mechanism.shared_with_quantile())))
    wanted = dp.rdp.RdpAccountant().compose(both, 50).get_epsilon(1e-5)
    assert mechanism.epsilon(50) == pytest.approx(wanted)


@pytest.mark.parametrize("path", [*PATHS, "dealt", "triton"])
def test_adding_any_one_user_changes_the_sum_by_at_most_the_clip(path, monkeypatch):
    use_path(path if path in PATHS else "loop", monkeypatch)
    if kind := {"dealt": DealtPath, "triton": TritonPath}.get(path):
        monkeypatch.setattr(select, "_candidates", lambda _: ([kind], []))
    data, module = random_federation([3, 4, 1, 7, 4, 2]), network()
    trainer = Trainer(data, TrainerSetup(Match(module), precision="float32"))
    description = trainer.prepare(Plan(4, 6), Scaling.of(np.ones(6), np.zeros(6)))
    assert "set aside" not in description
    data.features[data.rows(np.array([1]))] *= 1e6
    data.features[data.offsets[4]] = np.nan

    @settings(max_examples=2 if path == "triton" else 10)
    @given(st.sets(st.integers(0, 5), min_size=2), st.floats(1e-3, 1), st.floats(1e-2, 10))
    def check(users, clip, lr):
        def total(members):
            work = Assignment(
                read_state(module), members, ExampleRange(), LocalWork(0, 1), LocalStep(lr)
            )
            update, _ = train_cohort(
                trainer, work, np.ones(len(members)), UpdateTransform(clip=clip)
            )
            return update.change.parameters

        users = np.array(sorted(users))
        whole = total(users)
        for index in range(len(users)):
            assert np.linalg.norm(whole - total(np.delete(users, index))) <= clip * (1 + 1e-5)

    check()


@pytest.mark.parametrize("rule", ["fedavg", "superquantile:theta=0.25"])
def test_each_round_adds_noise_of_the_stated_size(rule, no_kernels, monkeypatch):
    def note_share(*arguments):
        shares.append(noisy_share(*arguments))
        return shares[-1]

    monkeypatch.setattr("fedrobust.flower.private_server.noisy_share", note_share)
    data, models, shares = random_federation([3, 9] * 10), [], []
    module = nn.Linear(6, 3)
    module.idle = nn.Parameter(torch.zeros(5000))  # no user's update moves it
    watch = [lambda report: models.append(report.model.idle.detach().numpy())]
    options = {"dp_noise": 2, "dp_clip": 0.01, "users_per_round": 5, "rounds": 12}
    result = quietly(data, module, rule, callbacks=watch, **options)
    noises, spread = np.diff(models, axis=0), 2 * 0.01 / 5
    if rule != "fedavg":
        spread = spread / 0.95**0.5 / np.clip(shares[1:], 0.25, 1)
    assert noises.std(axis=1) == pytest.approx(spread, rel=0.04)
    assert np.abs(np.corrcoef(noises) - np.eye(11)).max() < 0.06
    assert len(set(result.history["users_trained"])) > 2


def test_with_vanishing_noise_it_is_equal_weights_on_clipped_updates(no_kernels):
    data, common = random_federation([3, 9] * 4), {"scaling": "none"}
    private = quietly(data, dp_noise=1e-7, dp_clip=0.05, **common)
    plain = quietly(data, "linear", "fedavg:weighting=equal", clip_updates=0.05, **common)
    assert flat(private.model) == pytest.approx(flat(plain.model), abs=1e-6)


def test_the_budget_is_spent_by_the_last_round_and_nothing_else_is_learned(no_kernels):
    data = random_federation([3, 9] * 10)
    pixels = (30 * data.features + 100).clip(0, 255).astype(np.uint8)
    its = fr.Federation.from_arrays(pixels, data.labels, data.users.repeat(data.sizes))
    result = quietly(its, "linear", "superquantile:outliers=none", dp_epsilon=5, dp_delta=1e-4)
    assert 4.99 < result.summary["privacy"]["epsilon"] <= 5
    assert result.scaling(pixels) == pytest.approx(pixels / 127.5 - 1, abs=1e-6)
    assert result.summary["constant"] is None


@pytest.mark.parametrize("scale", [0.002, 0.7, 8])
def test_the_threshold_soon_finds_the_quantile_through_noise(scale):
    random, thresholds, trained = np.random.default_rng(0), [FIRST_THRESHOLD], []
    for round in range(1, 601):
        in_tail = random.uniform(0, scale, random.poisson(50)) >= thresholds[-1]
        share = noisy_share(in_tail, 50, 6.0, random)
        thresholds.append(next_threshold(thresholds[-1], share, 0.25, round))
        trained.append(in_tail.sum())
    assert np.mean(thresholds[200:]) == pytest.approx(0.75 * scale, rel=0.025)
    assert np.mean(thresholds[25:40]) == pytest.approx(0.75 * scale, rel=0.2)
    assert any(trained[:4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": "central", "dp_epsilon": 1}, "no run would be private"),
        ({"aggregator": "central:dp_epsilon=1"}, "takes no dp_epsilon"),
        ({"dp_clip": 0.1}, "need dp_epsilon or dp_noise"),
        ({"aggregator": "fedavg:dp_delta=1e-5,dp_noise=none"}, "need dp_epsilon or dp_noise"),
    ],
)
def test_a_request_for_privacy_is_never_ignored(options, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(random_federation([5] * 20), **options)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum() * self.training
        return super().forward(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": "minmax"}, "the strategy minmax"),
        ({"aggregator": "median"}, "the strategy median"),
        ({"aggregator": "flower.FedAvg"}, "the strategy flower"),
        ({"aggregator": "superquantile:outliers=auto"}, "without smoothing and outliers"),
        ({"sampler": "size"}, "the sampler size"),
        ({"algorithm": "scaffold"}, "local algorithm's state"),
        ({"patience": 2, "validation_fraction": 0.2}, "early stopping"),
        ({"model": network(norm=True)}, "buffers that change"),
        ({"model": Counting()}, "buffers that change"),
        ({"model": network(), "scaling": "standard"}, "fitted to the data"),
        ({"model": "linear"}, "fitted to the data"),
        ({"dp_noise": 1}, "dp_epsilon or dp_noise"),
    ],
)
def test_what_the_server_would_learn_unaccounted_is_refused(options, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(random_federation([5] * 20), dp_epsilon=3, callbacks=[pytest.fail], **options)
