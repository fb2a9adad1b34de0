"""A run whose numbers stay in tensors, as on a GPU, against the same run in NumPy."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import fedrobust as fr
from fedrobust.training.paths.base import RESIDENT_DEVICES
from fedrobust.training.trainer import Trainer
from tests.support.data import random_federation
from tests.support.runs import quietly

DATA = random_federation([5, 9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11])
pytestmark = pytest.mark.usefixtures("no_kernels", "no_report")


@pytest.fixture
def keep_on_the_device():
    yield lambda: RESIDENT_DEVICES.add("cpu")
    RESIDENT_DEVICES.discard("cpu")


class OwnRule(fr.Aggregator):
    def weights(self, cohort):
        return cohort.sizes

    def combine(self, updates, weights, cohort):
        assert isinstance(updates, np.ndarray)
        return updates.clip(-0.01, 0.01).mean(axis=0)


def network(*between):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), *between, nn.Tanh(), nn.Linear(4, 3))


@pytest.mark.parametrize("between", [[], [nn.BatchNorm1d(4)]], ids=["batched", "loop"])
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("fedavg", {"average_last": 0.5}),
        ("minmax", {"server_optimizer": "adam", "validation_fraction": 0.1, "patience": 1}),
        ("qfedavg", {"server_optimizer": "yogi"}),
        ("median", {"server_optimizer": "momentum"}),
        ("median:weighting=size", {}),
        ("trimmed-mean:trim=0.3,weighting=size", {}),
        (OwnRule(), {}),
        ("flower.FedMedian", {}),
    ],
)
def test_the_run_is_the_same_with_a_broken_user(between, rule, options, keep_on_the_device):
    data = copy.deepcopy(DATA)
    data.features[data.offsets[quietly(DATA, rounds=1).weights["user"][0]]] = np.nan
    options |= {"users_per_round": 5, "evaluate_every": 2, "device": "cpu"}
    wanted = quietly(data, network(*between), rule, **options)
    keep_on_the_device()
    found = quietly(data, network(*between), rule, **options)
    assert found.summary["users_failed"] == wanted.summary["users_failed"] > 0
    torch.testing.assert_close(found.model.state_dict(), wanted.model.state_dict())


def test_it_resumes_from_a_checkpoint(keep_on_the_device, tmp_path):
    keep_on_the_device()
    options = {"aggregator": "minmax", "server_optimizer": "adam"}
    unbroken = quietly(DATA, network(), rounds=5, **options)
    for rounds in (2, 5):
        resumed = quietly(DATA, network(), rounds=rounds, out=tmp_path, resume=True, **options)
    assert torch.equal(resumed.outputs(DATA.features), unbroken.outputs(DATA.features))


def test_a_schedule_is_built_a_round_ahead_and_only_once(keep_on_the_device, monkeypatch):
    options = {
        "rounds": 5,
        "stragglers": 0.5,
        "user_dropout": 0.2,
        "local_epochs": 2,
        "split": "within",
    }
    wanted, rounds, build = (
        quietly(DATA, network(), "superquantile", **options),
        [],
        Trainer.schedule,
    )

    def noted(trainer, users, example_range, work):
        rounds.append(work.round)
        return build(trainer, users, example_range, work)

    keep_on_the_device()
    monkeypatch.setattr(Trainer, "schedule", noted)
    found = quietly(DATA, network(), "superquantile", **options)
    assert rounds == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(found.model.state_dict(), wanted.model.state_dict())


class Transfers(TorchFunctionMode):
    """Notes each call that would bring numbers from a GPU to the host, and so wait for it."""

    NAMES = ("numpy", "item", "tolist", "__bool__", "__float__", "__int__", "__array__", "nonzero")

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in self.NAMES:
            self.sizes.append(args[0].numel())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("rule", "sizes"), [("fedavg", [4]), ("median", [4]), ("fedavg:server_optimizer=adam", [4, 1])]
)
def test_a_round_brings_only_who_failed_to_the_host(rule, sizes, keep_on_the_device):
    keep_on_the_device()
    transfers, by_round = Transfers(), []

    def count(_):
        by_round.append(transfers.sizes)
        transfers.sizes = []

    with transfers:
        result = quietly(DATA, network(), rule, rounds=4, evaluate_every=9, callbacks=[count])
    assert result.summary["training_path"].startswith("batched")
    assert by_round[1:] == [sizes] * 3
