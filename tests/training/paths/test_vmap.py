"""Tasks, optimisers and real networks on the paths that are built on vmap."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import fedrobust as fr
from fedrobust._util.arrays import ModelState
from fedrobust.models.loss import Loss
from fedrobust.models.networks import CharacterGru
from fedrobust.models.state import read_state
from fedrobust.models.tasks import Regression
from fedrobust.training.paths.agreement import check_against_loop
from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.compiled.dealt import DealtPath
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.paths.loop import LoopPath
from fedrobust.training.paths.select import choose_path
from fedrobust.training.paths.vmap import attention, norms
from fedrobust.training.paths.vmap.path import VmappedPath
from tests.support.data import random_federation
from tests.support.oracles import DEVICE, build_path, schedule_for
from tests.training.paths.small_models import MODELS, SIZES, TOKENS, small
from tests.training.paths.textbook import assert_each_user_matches, path_for

# As in `choose_path`, which would set the path aside.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
OWNERS = np.repeat(np.arange(len(SIZES)), SIZES)
OPTIONS = {"weight_decay": 0.1, "proximal_mu": 0.5, "clip_norm": 0.7}


class InGroupsOfThree(VmappedPath):
    """Whether or not that pays on a CPU."""

    def _users_in_a_group(self, *_):
        return 3


@pytest.fixture(params=[InGroupsOfThree, DealtPath], ids=["in groups", "dealt"])
def kind(request):
    return request.param


def mlp(*between):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *between, nn.Tanh(), nn.Linear(8, 3))


def of_task(task):
    if task == "sequence":
        return small("GRU")
    x, y = np.split(np.random.default_rng(0).normal(size=(len(OWNERS), 9)), [6], axis=1)
    labels = {"classification": y.argmax(axis=1), "multilabel": y > 0, "regression": y}[task]
    return mlp(), fr.Federation.from_arrays(x, labels, OWNERS, task=task)


@pytest.mark.parametrize("name", MODELS)
def test_real_networks_match_a_plain_loop_with_their_buffers(kind, name):
    module, data = small(name)
    schedule = schedule_for(data, 4, epochs=2, lr=0.02)
    assert_each_user_matches(path_for(kind, module, data), module, data, schedule, 1e-3)


@pytest.mark.parametrize("name", ["CNN with dropout", "transformer", "LSTM", "GRU"])
def test_dropout_is_off_for_the_check_and_else_belongs_to_the_user_and_the_round(kind, name):
    module, data = small(name, dropout=0.3)
    path, state = path_for(kind, module, data), read_state(module)
    check_against_loop(path, path.reference())

    def change(schedule, path=path):
        torch.rand(1)  # the global generator is never twice the same
        return path.train(state, schedule, None).change.on_host().parameters

    schedule = schedule_for(data, 4)
    first = change(schedule)
    assert np.array_equal(first, change(schedule, path_for(kind, module, data)))
    assert change(schedule.select(np.array([3, 1]))) == pytest.approx(first[[3, 1]], abs=1e-5)
    next_round = replace(schedule, keys=schedule.keys + 1)
    assert np.abs(change(next_round) - first).max(axis=1).min() > 1e-4


@pytest.mark.parametrize(
    "step",
    [{}, {"momentum": 0.8, **OPTIONS}]
    + [{"optimizer": name, **options} for name in ("adam", "adamw") for options in ({}, OPTIONS)],
    ids=lambda step: "+".join(map(str, [step.get("optimizer", "sgd"), *step])),
)
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression", "sequence"])
def test_each_task_and_optimiser_matches_torch_optim(task, step):
    module, data = of_task(task)
    schedule = schedule_for(data, 4, epochs=2, lr=0.02, **step)
    assert_each_user_matches(path_for(InGroupsOfThree, module, data), module, data, schedule, 1e-3)


def test_adam_sees_gradients_that_are_too_small_to_move_a_weight(kind):
    def faint(outputs, targets):
        return 1e-6 * functional.cross_entropy(outputs, targets)

    module, data = of_task("classification")
    path = path_for(kind, module, data, loss=Loss(faint))
    schedule = schedule_for(data, 4, lr=0.01, optimizer="adam")
    assert_each_user_matches(path, module, data, schedule, 1e-3, faint)


def test_a_batch_of_nothing_but_padding_is_a_step_of_zero(kind):
    module, data = small("GRU")
    data.labels[data.offsets[1] : data.offsets[2]] = -100
    assert_each_user_matches(path_for(kind, module, data), module, data, schedule_for(data, 4))


def test_a_tasks_own_loss_gets_the_inputs_and_may_not_mix_examples():
    class Weighted(Regression):
        def loss(self, outputs, batch):
            weights = batch["x"][:, 0].abs() / 20
            return weights * (outputs - batch["y"]).square().sum(dim=1), weights

    class Centred(Regression):
        def loss(self, outputs, batch):
            return super().loss(outputs - outputs.mean(dim=0) / 100, batch)

    _, data = of_task("regression")
    module = nn.Sequential(nn.ReLU(inplace=True), mlp())
    path = path_for(InGroupsOfThree, module, data, loss=Loss(task=Weighted()))
    found, expected = (
        it.train(read_state(module), schedule_for(data, 4), None).change.on_host().parameters
        for it in (path, LoopPath(path.reference()))
    )
    assert found == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UnsupportedError, match="affect each other"):
        path_for(InGroupsOfThree, module, data, loss=Loss(task=Centred()))


@pytest.mark.parametrize(
    ("task", "optimizer", "reason"),
    [
        ("classification", "adam", "no gradients for adam"),
        ("classification", "adamw", "no gradients for adamw"),
        ("multilabel", "sgd", "several targets"),
        ("regression", "sgd", "several targets"),
    ],
)
def test_fused_kernels_refuse_adam_and_other_tasks(task, optimizer, reason):
    with pytest.raises(UnsupportedError, match=reason):
        path_for(NumbaPath, nn.Linear(6, 3), of_task(task)[1], optimizer=optimizer)


class AlwaysEvaluating(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class Each(nn.Module):
    """Each example is several rows for the layer."""

    def __init__(self, layer, examples_first=True):
        super().__init__()
        self.layer, self.axis = layer, 0 if examples_first else 1

    def forward(self, x):
        x = x.movedim(0, self.axis)
        return self.layer(x.flatten(0, 1)).view(x.shape).movedim(self.axis, 0)


NORMS = {
    "usual": lambda: [nn.BatchNorm1d(8)],
    "bare": lambda: [nn.BatchNorm1d(8, eps=0.1, momentum=0.6, affine=False)],
    "cumulative": lambda: [nn.BatchNorm1d(8, momentum=None)],
    "frozen": lambda: [AlwaysEvaluating(8).requires_grad_(False)],
    "over positions": lambda: [nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()],
    "over rows": lambda: [nn.Unflatten(1, (2, 4)), Each(nn.BatchNorm1d(4, 0.01)), nn.Flatten()],
}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_leaves_padding_out_and_keeps_statistics_for_each_user(kind, name):
    module, data = mlp(*NORMS[name]()), random_federation(SIZES)
    module(torch.from_numpy(data.features))  # so that the statistics are not the first ones
    schedule = schedule_for(data, 4, lr=0.01, momentum=0.5)
    assert_each_user_matches(path_for(kind, module, data), module, data, schedule, 1e-3)


def test_buffers_are_summed_as_the_loop_sums_them_without_a_user_who_diverges(kind):
    module, data = mlp(nn.BatchNorm1d(8)), random_federation(SIZES)
    module.register_buffer("mask", torch.tensor([-torch.inf, 1]))
    path = path_for(kind, module, data)
    path.examples.features[data.offsets[3] + 2] = torch.nan
    parameters, buffers = read_state(module)
    state = ModelState(parameters, buffers + np.r_[0, 0, np.full(17, 0.7)])  # the counter too
    found, expected = (
        it.train(state, schedule_for(data, 4, lr=0.01), np.arange(1, 6) / 15)
        for it in (path, LoopPath(path.reference()))
    )
    assert found.failed.tolist() == expected.failed.tolist() == [False, False, False, True, False]
    for ours, theirs in zip(found.change.on_host(), expected.change.on_host(), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_batch_norm_is_refused_where_it_cannot_tell_the_padding():
    module = mlp(nn.Unflatten(1, (2, 4)), Each(nn.BatchNorm1d(4), False), nn.Flatten())
    with pytest.raises(UnsupportedError, match="affect each other"):
        path_for(InGroupsOfThree, module, random_federation(SIZES))


def test_batch_norm_keeps_its_digits_when_the_mean_dwarfs_the_spread(kind):
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(6, 3))
    data = random_federation(SIZES, (2, 3))
    data.features[:] += 3000
    assert_each_user_matches(
        path_for(kind, module, data), module, data, schedule_for(data, 4), 5e-3
    )


@settings(max_examples=20)
@given(
    groups=st.integers(1, 3),
    width=st.integers(2, 3),
    positions=st.lists(st.integers(1, 3), max_size=3),
    mean=st.sampled_from([0, 3000]),
)
def test_group_norm_in_plain_arithmetic_is_pytorchs(groups, width, positions, mean):
    torch.manual_seed(0)
    x = torch.randn(2, groups * width, *positions) + mean
    affine = torch.randn(2, groups * width)
    expected = functional.group_norm(x.double(), groups, *affine.double(), eps=0.1)
    assert (norms.group_norm(x, groups, *affine, eps=0.1) - expected).abs().max() < 2e-3


def halving(x, p):
    """In place of dropout, so that it shows where it is applied."""
    assert p == 0.25
    return x / 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.arange(20.0).sin().view(4, 5)},
        {"attn_mask": torch.ones(4, 5, dtype=torch.bool).tril(-1)},  # the first query sees nothing
        {"enable_gqa": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_scaled_dot_product_attention_is_pytorchs(options):
    torch.manual_seed(0)
    heads = 2 if "enable_gqa" in options else 4
    tensors = torch.randn(3, 4, 4, 6), torch.randn(3, heads, 5, 6), torch.randn(3, heads, 5, 2)
    found = attention.scaled_dot_product(halving, *tensors, dropout_p=0.25, **options)
    expected = functional.scaled_dot_product_attention(*tensors, **options) / 2
    assert torch.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("own_sizes", [False, True])
@pytest.mark.parametrize("mask_axes", [0, 2, 3])
def test_multi_head_attention_is_pytorchs(own_sizes, mask_axes, monkeypatch):
    torch.manual_seed(0)
    sizes = (3, 7) if own_sizes else (6, 6)
    layer = nn.MultiheadAttention(6, 2, 0.25, bias=not own_sizes, kdim=sizes[0], vdim=sizes[1])
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    tensors = torch.randn(4, 3, 6), *(torch.randn(5, 3, size) for size in sizes)
    options = {"average_attn_weights": own_sizes}
    if mask_axes:
        options["attn_mask"] = (torch.rand((6, 4, 5)[-mask_axes:]) < 0.4) & (torch.arange(5) > 0)
        options["key_padding_mask"] = torch.arange(5) > torch.arange(2, 5)[:, None]
    monkeypatch.setattr(functional, "dropout", halving)
    expected = layer(*tensors, **options)
    monkeypatch.setattr(
        functional,
        "multi_head_attention_forward",
        lambda *given, **named: attention.multi_head(halving, *given, **named),
    )
    for ours, theirs in zip(layer(*tensors, **options), expected, strict=True):
        assert torch.allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_deep_two_way_gru_with_a_learned_start_and_a_frozen_layer(batch_first):
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 4, 2, batch_first, batch_first, bidirectional=True)
            self.gru.weight_hh_l1.requires_grad_(False)
            self.start, self.out = nn.Parameter(torch.randn(4, 1, 4)), nn.Linear(8 + 16, 3)

        def forward(self, x):
            start = self.start.expand(-1, len(x), -1).contiguous()
            outputs, ends = self.gru(x if batch_first else x.transpose(0, 1), start)
            ends = ends.transpose(0, 1).flatten(1)
            return self.out(torch.cat([outputs.select(int(batch_first), 1), ends], dim=1))

    torch.manual_seed(0)
    module, data = Deep(), random_federation(SIZES, (4, 3))
    path = path_for(VmappedPath, module, data)
    assert_each_user_matches(path, module, data, schedule_for(data, 4))


def test_a_recurrent_layer_does_not_ask_batched_weights_for_their_address(monkeypatch):
    def as_on_a_gpu(layer):
        for weight in layer._flat_weights:
            weight.data_ptr()

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", as_on_a_gpu)
    module, data = small("LSTM")
    path = path_for(VmappedPath, module, data)
    assert_each_user_matches(path, module, data, schedule_for(data, 4))


def long_lines(module):
    x, y = np.random.default_rng(0).integers(TOKENS, size=(2, len(OWNERS), 60))
    return module, fr.Federation.from_arrays(x, y, OWNERS)


@pytest.mark.skipif(DEVICE == "cuda", reason="the rule is the CPU's")
@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("make", "now", "in_format_1"),
    [
        (lambda: (mlp(nn.BatchNorm1d(8)), random_federation(3 * SIZES)), VmappedPath, LoopPath),
        (lambda: (mlp(nn.BatchNorm1d(8)), random_federation(SIZES)), LoopPath, LoopPath),
        (lambda: long_lines(CharacterGru(TOKENS, TOKENS, "sequence")), VmappedPath, LoopPath),
        (lambda: long_lines(CharacterGru(TOKENS, 2000, "sequence")), LoopPath, LoopPath),
        (lambda: small("CNN with BatchNorm"), LoopPath, LoopPath),
        (lambda: small("GRU"), VmappedPath, LoopPath),
        (lambda: small("LSTM", dropout=0.1), VmappedPath, VmappedPath),
        (lambda: small("transformer"), VmappedPath, VmappedPath),
        (lambda: small("transformer", dropout=0.1), VmappedPath, LoopPath),
    ],
)
def test_the_choice_on_a_cpu_and_for_runs_of_format_1(make, now, in_format_1, monkeypatch):
    monkeypatch.setattr("fedrobust.training.paths.onednn.mkl_is_slow_here", lambda: False)
    for format_1, expected in ((False, now), (True, in_format_1)):
        assert type(path_for(choose_path, *make(), format_1=format_1)[0]) is expected


@pytest.mark.parametrize("kind", [NumbaPath, DealtPath])
def test_many_users_parameters_are_packed_at_once(kind):
    module, data = small("CNN with dropout")
    path = path_for(kind, module, data) if kind is DealtPath else build_path(kind, module, data, 4)
    rows = torch.randn(3, len(read_state(module).parameters), device=path.device)
    packed = path.pack(rows)
    assert torch.equal(packed[1], path.pack(rows[1]))
    assert torch.equal(path.unpack(packed), rows)
