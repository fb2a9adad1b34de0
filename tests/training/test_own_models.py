"""Users' own models and local optimisers, against `torch.optim.SGD` in float64."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

import fedrobust as fr
from benchmarks.zoo import ZOO, example
from fedrobust.models.state import read_state
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.select import choose_path
from fedrobust.training.paths.vmap.path import VmappedPath
from tests.support.data import random_federation
from tests.support.oracles import DEVICE, assert_matches_textbook, build_path, schedule_for
from tests.support.runs import flat, quietly

SIZES = [2, 8, 10, 19, 4]
EVERYTHING = {"momentum": 0.8, "weight_decay": 0.1, "proximal_mu": 0.5, "clip_norm": 0.7}
# The fastest path that is right for each model, and why no faster one is.
PATHS = {
    "MLP": ("fused", ""),
    "MLP with a frozen layer": ("batched", "frozen"),
    "MLP with tied weights": ("batched", "no kernel for Tanh"),
    "ConvNet with strides": ("batched", "stride"),
    "ConvNet with BatchNorm": ("per-user loop", "convolutions with BatchNorm"),
    "embedding and LSTM": ("batched", "tokens"),
    "transformer": ("batched", "tokens"),
}


@pytest.mark.parametrize("step", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("name", [name for name in ZOO if "dropout" not in name])
def test_the_chosen_path_matches_a_plain_loop(name, step):
    module, data = example(name, 8, SIZES)
    path, reasons = build_path(choose_path, module, data, 8, device=DEVICE)
    expected, reason = PATHS[name]
    assert path.name.startswith(expected)
    assert reason in " ".join(reasons)
    assert_matches_textbook(path, module, data, schedule_for(data, 8, 2, 0.05, **step), 1e-4)


@pytest.mark.parametrize("name", ZOO)
def test_each_model_learns_and_repeats_whatever_the_global_seed(name):
    module, data = example(name, 8, [30] * 8)
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        results.append(
            quietly(data, module, rounds=12, lr=0.5 if "LSTM" in name else 0.2, batch_size=8)
        )
    assert np.array_equal(flat(results[0].model), flat(results[1].model))
    assert results[0].users["loss"].mean() < 0.9 * np.log(5)
    in_the_loop = name == "ConvNet with BatchNorm"
    assert results[0].summary["training_path"].startswith("per-user loop") == in_the_loop
    wrong = results[0].predict(data.features) != data.labels
    assert results[0].users["error"] == pytest.approx(wrong.reshape(8, 30).mean(axis=1))


@pytest.fixture(params=["loop", "batched", "numba", "triton"])
def build(request):
    kinds = {"loop": LoopPath, "batched": VmappedPath, "numba": NumbaPath}
    kind = (
        kinds.get(request.param)
        or pytest.importorskip("fedrobust.training.paths.fused.gpu.path").TritonPath
    )
    device = "cpu" if kind is NumbaPath else DEVICE
    return lambda module, data: build_path(kind, module, data, 8, device=device, cohort=4)


@pytest.mark.parametrize("option", EVERYTHING)
def test_each_local_option_on_each_path(build, option):
    module, data = example("MLP", 8, [1, *SIZES])
    schedule = schedule_for(data, 8, **{option: EVERYTHING[option]})
    assert_matches_textbook(build(module, data), module, data, schedule)


def test_each_users_own_update_on_each_path(build):
    module, data = example("MLP", 8, SIZES)
    data.features[data.offsets[1]] = np.nan
    path, schedule, weights = build(module, data), schedule_for(data, 8), np.arange(1.0, 6)
    each, summed = (path.train(read_state(module), schedule, it) for it in (None, weights))
    assert each.failed.tolist() == summed.failed.tolist() == [False, True, False, False, False]
    assert weights @ each.change.on_host().parameters == pytest.approx(
        summed.change.on_host().parameters, abs=1e-6
    )


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_deep_two_way_lstm_is_batched_and_right(batch_first):
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(
                3, 4, 2, bias=batch_first, batch_first=batch_first, bidirectional=True
            )
            self.out = nn.Linear(8 + 32, 3)

        def forward(self, x):
            outputs, ends = self.lstm(x if batch_first else x.transpose(0, 1))
            ends = torch.cat(ends).transpose(0, 1).flatten(1)
            return self.out(torch.cat([outputs.select(int(batch_first), 1), ends], dim=1))

    torch.manual_seed(0)
    module, data = Deep(), random_federation(SIZES, (4, 3))
    assert_matches_textbook(
        build_path(VmappedPath, module, data, 8), module, data, schedule_for(data, 8)
    )


def test_batched_dropout_is_independent_across_units_users_and_steps_whoever_shares_the_group():
    class Counting(nn.Module):
        """With a rate of 1, a step lowers each weight by its unit's factor."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(20_000))

        def forward(self, x):
            return functional.dropout(self.weight.expand(len(x), -1), 0.25, self.training).sum(1)

    def kept(sizes, cohort):
        module, data = Counting(), random_federation(sizes, classes=2)
        path = build_path(
            VmappedPath, module, data, 1, cohort=cohort, loss=lambda out, _: out.mean()
        )
        update = path.train(read_state(module), schedule_for(data, 1, lr=1), None)
        return -0.75 * update.change.on_host().parameters

    counts = kept([1, 1, 4, 1, 1], cohort=5)
    assert np.array_equal(counts[:3], kept([1, 1, 4], cohort=4))
    assert np.unique(counts[0]) == pytest.approx([0, 1])
    shares = np.bincount(counts[2].round().astype(int)) / 20_000
    assert shares == pytest.approx(stats.binom.pmf(range(5), 4, 0.75), abs=0.012)
    assert np.corrcoef([*counts, np.roll(counts[0], 1)]) == pytest.approx(np.eye(6), abs=0.03)


def test_a_token_outside_the_embedding_is_refused():
    module, data = example("embedding and LSTM", 8, SIZES)
    data.features[7, 3] = 50
    with pytest.raises(fr.InputError, match="tokens 0 to 50"):
        quietly(data, module, users_per_round=2)


def test_bytes_reach_an_embedding_unscaled_and_lazy_layers_are_seeded():
    _, data = example("embedding and LSTM", 8, SIZES)
    owners = np.repeat(data.users, data.sizes)
    module = nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.LazyLinear(5))
    wide, narrow = (
        quietly(fr.Federation.from_arrays(x, data.labels, owners), module, users_per_round=2)
        for x in (data.features, data.features.astype(np.uint8))
    )
    assert np.array_equal(flat(wide.model), flat(narrow.model))


class CountingSteps(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += self.training
        return super().forward(x)


def steps_taken(**options):
    totals, data = [0], random_federation([40, 40])
    watch = [lambda report: totals.append(report.model.steps.item())]
    fixed = {"rounds": 800, "users_per_round": 1, "batch_size": 10}
    result = quietly(data, CountingSteps(), callbacks=watch, **fixed | options)
    return np.diff(totals), result


def test_step_caps_stragglers_and_dropout_are_seeded_and_as_frequent_as_asked():
    assert set(steps_taken(rounds=2, local_epochs=3, max_local_steps=7)[0]) == {7}
    steps, result = steps_taken(stragglers=0.5, user_dropout=0.2)
    assert np.array_equal(steps[:40], steps_taken(stragglers=0.5, user_dropout=0.2, rounds=40)[0])
    shares = np.bincount(steps.astype(int)) / 800
    assert shares == pytest.approx([0.2, 0.4 / 3, 0.4 / 3, 0.4 / 3, 0.4], abs=0.04)
    assert np.array_equal(result.history["users_dropped"], steps == 0)
