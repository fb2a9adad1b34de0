"""The general paths, and the choice between all of them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedrobust.models.building import build_model
from fedrobust.models.state import read_state
from fedrobust.training.cudnn import repeatable_cudnn
from fedrobust.training.paths.cuda_graphs import GraphedStep
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.select import choose_path
from fedrobust.training.paths.vmap.path import VmappedPath
from tests.support.data import random_federation
from tests.support.oracles import (
    DEVICE,
    assert_matches_textbook,
    build_path,
    schedule_for,
    textbook_change,
)

SIZES = [1, 16, 17, 40, 5, 1, 32]


@pytest.fixture(autouse=True)
def without_tf32():
    with repeatable_cudnn():
        yield


class Network(nn.Module):
    """A convolution and a linear layer, joined by any function."""

    def __init__(self, between, **conv):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.between = nn.Conv2d(1, 4, 3, **conv), between
        self.out = nn.Linear(between(self.conv(torch.zeros(2, 1, 6, 6))).shape[1], 3)

    def forward(self, x):
        return self.out(self.between(self.conv(x)))


def flattened(*layers, **conv):
    return Network(nn.Sequential(*layers, nn.Flatten()), **conv)


def frozen():
    module = flattened()
    module.conv.bias.requires_grad_(False)
    return module


def tied():
    shared = nn.Linear(64, 64)
    return Network(nn.Sequential(nn.Flatten(), shared, nn.ReLU(), shared))


def hooked():
    module = flattened()
    module.conv.register_forward_hook(lambda _, __, output: 1.001 * output)
    return module


@pytest.mark.parametrize("kind", [LoopPath, VmappedPath, NumbaPath])
@pytest.mark.parametrize("name", ["convnet", "linear", "mlp"])
def test_two_epochs_with_short_batches_and_one_example_users(kind, name, monkeypatch):
    monkeypatch.setattr("fedrobust.training.paths.vmap.path.MIN_USERS_ON_CPU", 1)
    monkeypatch.setattr("fedrobust.training.paths.vmap.path.MAX_ACTIVATION_BYTES_ON_CPU", 1 << 30)
    module = build_model(name, (1, 28, 28), 62, seed=0)
    # With this seed, no pooling window or ReLU is so near a tie that rounding could tip it.
    data = random_federation([1, 4, 5, 11, 1], (1, 28, 28), 62, seed=21)
    path = build_path(kind, module, data, 4, device="cpu" if kind is NumbaPath else DEVICE)
    assert_matches_textbook(path, module, data, schedule_for(data, 4, epochs=2, lr=0.01))


@pytest.mark.parametrize(
    ("make", "expected", "reason"),
    [
        (lambda: flattened(nn.ReLU(True), nn.MaxPool2d(2)), "fused", ""),
        (
            lambda: Network(lambda x: functional.max_pool2d(x, 2).relu().view(x.size(0), -1)),
            "fused",
            "",
        ),
        (
            lambda: Network(lambda x: torch.flatten(torch.max_pool2d(torch.relu(x), 2), 1)),
            "fused",
            "",
        ),
        (lambda: flattened(nn.Tanh()), "batched", "Tanh"),
        (lambda: flattened(nn.MaxPool2d(2, stride=1)), "batched", "pooling"),
        (lambda: flattened(nn.MaxPool2d(3, ceil_mode=True)), "batched", "pooling"),
        (lambda: flattened(stride=2), "batched", "stride"),
        (lambda: Network(lambda x: (x + x.relu()).flatten(1)), "batched", "chain"),
        (lambda: Network(lambda x: x.transpose(2, 3).flatten(1)), "batched", "transpose"),
        (frozen, "batched", "frozen"),
        (tied, "batched", "tied"),
        (hooked, "batched", "hooks"),
        (lambda: flattened(nn.BatchNorm2d(4), bias=False), "loop", "BatchNorm"),
        (lambda: Network(lambda x: (x - x.mean(0) / 2).flatten(1)), "loop", "affect each other"),
        (lambda: Network(lambda x: (x if x.sum() > 0 else -x).flatten(1)), "loop", "control flow"),
    ],
)
def test_a_model_gets_the_fastest_path_that_is_right(make, expected, reason):
    module, data = make(), random_federation(SIZES, (1, 6, 6))
    path, reasons = build_path(choose_path, module, data, 8, device=DEVICE)
    assert expected in path.name
    assert reason in " ".join(reasons)
    schedule = schedule_for(data, 8, epochs=2, lr=0.02)
    update = path.train(read_state(module), schedule, np.ones(len(SIZES)))
    wanted = textbook_change(module, data, schedule, np.ones(len(SIZES)))
    assert update.change.on_host().parameters == pytest.approx(wanted, abs=1e-5)


def test_kernels_with_one_wrong_bias_are_set_aside(monkeypatch):
    unpack = NumbaPath.unpack

    def without_last_bias(self, row):
        return unpack(self, row).index_fill(-1, torch.tensor(-1), 0)

    monkeypatch.setattr(NumbaPath, "unpack", without_last_bias)
    path, reasons = build_path(choose_path, flattened(), random_federation(SIZES, (1, 6, 6)), 8)
    assert isinstance(path, VmappedPath)
    assert reasons == [
        "fused CPU kernels set aside: it disagrees with the per-user loop on out.bias"
    ]


@pytest.mark.parametrize(
    ("layer", "after", "expected"),
    [
        (nn.Dropout, nn.Tanh, "batched"),
        (nn.Dropout2d, nn.Tanh, "loop"),
        (nn.Dropout, nn.Identity, "fused"),
        (nn.Dropout2d, nn.Identity, "fused"),
    ],
)
def test_dropout_repeats_and_leaves_the_global_generator_alone(layer, after, expected):
    module, data = flattened(layer(0.5), after()), random_federation(SIZES, (1, 6, 6))
    path, _ = build_path(choose_path, module, data, 8, device=DEVICE)
    changes = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        changes.append(
            path.train(read_state(module), schedule_for(data, 8), np.ones(7)).change.on_host()
        )
        assert torch.equal(torch.get_rng_state(), before)
    assert expected in path.name
    assert changes[0].parameters == pytest.approx(changes[1].parameters, abs=1e-6)


@pytest.mark.parametrize("kind", [LoopPath, VmappedPath, NumbaPath])
def test_a_user_who_diverges_is_left_out_and_harms_nobody(kind):
    module, data = flattened(nn.ReLU(), nn.MaxPool2d(2)), random_federation(SIZES, (1, 6, 6))
    schedule, weights = schedule_for(data, 8), np.array([1, 1, 1, 0, 1, 1, 1.0])
    wanted = textbook_change(module, data, schedule, weights)
    data.features[data.offsets[3] + 9] = np.nan
    update = build_path(kind, module, data, 8, cohort=4).train(
        read_state(module), schedule, np.ones(7)
    )
    assert update.failed.tolist() == (weights == 0).tolist()
    assert update.change.on_host().parameters == pytest.approx(wanted, abs=1e-5)


def test_threads_do_not_change_a_single_bit():
    module = build_model("convnet", (1, 28, 28), 62, seed=0)
    data = random_federation(SIZES, (1, 28, 28), 62)
    changes, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            path = build_path(NumbaPath, module, data, 16)
            changes.append(
                path.train(read_state(module), schedule_for(data, 16), np.ones(7)).change.on_host()
            )
            assert len(path.workspaces) == torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)
    assert np.array_equal(changes[0].parameters, changes[1].parameters)


def test_graphed_steps_pad_to_a_few_sizes_with_idle_users():
    totals = torch.zeros(6, device=DEVICE)
    sizes = set()

    def step(rows, rates):
        sizes.add(len(rows))
        totals[: len(rows)] += (rows * rates).sum(dim=1)

    graphed = GraphedStep(step, 6, 2, torch.device(DEVICE))
    for users in (6, 5, 3, 3, 2, 1):
        graphed(torch.full((users, 2), 5, device=DEVICE), torch.ones(users, 2, device=DEVICE))
    assert sizes == {1, 2, 4, 6}
    assert totals.tolist() == [60, 50, 40, 20, 20, 10]


def test_a_callers_autocast_does_not_change_the_scores():
    module, data = flattened(), random_federation(SIZES, (1, 6, 6))
    path, state, rows = build_path(LoopPath, module, data, 16), read_state(module), torch.arange(8)
    expected = next(path.logits(state, rows))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(next(path.logits(state, rows)), expected)
