"""Lanes against the per-user loop. Without a GPU, a stand-in takes the place of CUDA's streams."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.zoo import ZOO, example
from fedrobust import Federation
from fedrobust.models.behaviour import examine
from fedrobust.models.loss import Loss
from fedrobust.models.state import read_state
from fedrobust.objectives import PgdTraining, Renyi, Wasserstein
from fedrobust.training.cudnn import repeatable_cudnn
from fedrobust.training.paths import lanes, select
from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.lanes import LanesPath
from fedrobust.training.paths.loop import LoopPath
from tests.models.idioms import WORKING
from tests.support.data import random_federation
from tests.support.oracles import DEVICE, assert_matches_textbook, build_path, schedule_for

SIZES = [2, 8, 9, 19, 4]
EVERYTHING = {"momentum": 0.8, "weight_decay": 0.1, "proximal_mu": 0.5, "clip_norm": 0.7}


class TracedStream:
    """Like a CUDA graph, a trace keeps its tensors and its numbers, and forgets all the Python."""

    def __init__(self, device):
        self._generator = torch.Generator()

    @staticmethod
    def memory(device):
        return 1 << 33

    @staticmethod
    def take_turns(queues):
        busy = list(queues.values())
        while busy:
            busy = [queue for queue in busy if not next(queue, "done")]

    def renew(self):
        pass

    def seed(self, key):
        self._generator.manual_seed(key)

    def capture(self, work, warm_up):
        with self._own_generator():
            trace = make_fx(lambda: work())()
        return self.eager(torch.no_grad()(trace))

    def eager(self, work):
        return self._own_generator()(work)

    @contextmanager
    def _own_generator(self):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator.get_state())
            yield
            self._generator.set_state(torch.get_rng_state())


@pytest.fixture(autouse=True)
def two_lanes(monkeypatch):
    monkeypatch.setattr(lanes, "MAX_LANES", 2)
    monkeypatch.setattr(lanes, "STEPS_PER_LOAD", 4)
    if DEVICE == "cpu":
        monkeypatch.setattr(LanesPath, "stream_type", TracedStream)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM has no trace
    with repeatable_cudnn():
        yield


def both(module, data, objective=None):
    def build(kind):
        return lambda workload: kind(replace(workload, objective=objective and objective()))

    return (build_path(build(it), module, data, 8, device=DEVICE) for it in (LanesPath, LoopPath))


def assert_same(paths, module, schedule, weights):
    state = read_state(module)
    state.buffers[:] += 0.25  # the server's counters are means, and so fractional
    ours, theirs = (path.train(state, schedule, weights) for path in paths)
    assert ours.failed.tolist() == theirs.failed.tolist()
    for found, wanted in zip(ours.change.on_host(), theirs.change.on_host(), strict=True):
        assert np.linalg.norm(found - wanted) <= 1e-4 * np.linalg.norm(wanted)
    return ours


@pytest.mark.parametrize("name", ["MLP with dropout", "ConvNet with BatchNorm"])
def test_graphs_serve_round_after_round_with_buffers_dropout_and_new_rates(name):
    module, data = example(name, 8, SIZES)
    paths, weights = list(both(module, data)), np.arange(1, 6) / 15
    for lr in (0.05, 0.01):
        schedule = schedule_for(data, 8, epochs=2, lr=lr)
        first = assert_same(paths, module, schedule, weights)
    again = assert_same(paths, module, schedule, weights)
    assert all(map(np.array_equal, first.change.on_host(), again.change.on_host()))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ZOO if "dropout" not in name])
def test_each_model_matches_the_textbook_with_every_local_option(name):
    module, data = example(name, 8, [8, 10, 2])
    path = build_path(LanesPath, module, data, 8, device=DEVICE)
    assert_matches_textbook(path, module, data, schedule_for(data, 8, 1, 0.05, **EVERYTHING), 1e-4)


def test_groups_and_lanes_change_no_users_row_and_a_broken_user_counts_as_zeros():
    module, data = example("MLP", 8, SIZES)
    data.features[data.offsets[1]] = np.nan
    paths, schedule = list(both(module, data)), schedule_for(data, 8, **EVERYTHING)
    whole = assert_same(paths, module, schedule, None)
    assert whole.failed.tolist() == [False, True, False, False, False]
    paths[0]._group_size = 2
    in_groups = assert_same(paths, module, schedule, None)
    assert np.array_equal(in_groups.change.on_host().parameters, whole.change.on_host().parameters)
    assert_same(paths, module, schedule, np.full(5, 0.2))


def test_objectives_draw_by_user_and_see_each_rounds_shared_values():
    module, data = nn.Linear(6, 3), random_federation([8, 4])
    data, weights = replace(data, groups=np.arange(12) % 2), np.array([0.5, 0.5])
    schedule = schedule_for(data, 8)
    assert_same(both(module, data, lambda: PgdTraining(0.1, steps=2)), module, schedule, weights)
    paths = list(both(module, data, Renyi))
    for seed in (0, 1):
        shared = np.random.default_rng(seed).normal(size=(3, 2)).astype(np.float32)
        assert_same(paths, module, replace(schedule, shared=shared), weights)


def test_the_renyi_objective_passes_the_check_and_then_takes_the_servers_values():
    module, data = nn.Linear(6, 3), replace(random_federation([8, 4]), groups=np.arange(12) % 2)
    paths = list(both(module, data, Renyi))
    select.check_against_loop(paths[0], paths[0].reference())
    shared = np.random.default_rng(1).normal(size=(3, 4)).astype(np.float32)  # with absent groups
    assert_same(paths, module, replace(schedule_for(data, 8), shared=shared), None)


def test_a_shape_is_warmed_up_in_one_lane_and_again_after_the_check(monkeypatch):
    module, data = nn.Linear(6, 3), random_federation([12, 12])
    path, _ = both(module, data)
    select.check_against_loop(path, path.reference())
    warm_ups, capture = [], LanesPath.stream_type.capture

    def noted(stream, work, warm_up):
        warm_ups.append(warm_up)
        return capture(stream, work, warm_up)

    monkeypatch.setattr(LanesPath.stream_type, "capture", noted)
    path.train(read_state(module), schedule_for(data, 8), None)
    assert warm_ups == [True] * 4 + [True, False, False, False]


def test_nothing_is_uploaded_once_the_lanes_have_work(monkeypatch):
    module, data = nn.Linear(6, 3), random_federation([8, 4])
    path, _ = both(module, data)
    take_turns = LanesPath.stream_type.take_turns

    def then_no_uploads(queues):
        take_turns(queues)
        monkeypatch.delattr(torch, "from_numpy")

    monkeypatch.setattr(LanesPath.stream_type, "take_turns", then_no_uploads)
    path.train(read_state(module), schedule_for(data, 8), np.array([0.5, 0.5]))


class Kernels(TorchDispatchMode):
    """Counts as CUDA does: a list takes one kernel only if its types and layouts all match."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_one = True
        if "_foreach" in func.__name__:
            lists = [it for it in args if isinstance(it, list)]
            layouts = [[(it.shape, it.stride()) for it in tensors] for tensors in lists]
            is_one = all(it == layouts[0] for it in layouts)
            is_one &= all(len({it.dtype for it in tensors}) == 1 for tensors in lists)
        if not func.is_view:
            self.count += 1 if is_one else len(args[0])
        return func(*args, **kwargs or {})


def test_more_layers_take_no_more_kernels_to_begin_and_end_a_user():
    def kernels(norms):
        layers = [nn.BatchNorm2d(2) for _ in range(norms)]
        module = nn.Sequential(
            nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 2, (3, 1)), *layers, nn.Flatten(),
            nn.Linear(2, 3),
        )  # fmt: skip
        data = random_federation([8])
        path, _ = both(module, data)
        schedule = schedule_for(data, 8)
        pieces = path._lanes[0].pieces(schedule.counts[:0], schedule.step, schedule.personal)
        with Kernels() as counted:
            for work in pieces.values():
                work()
        return counted.count

    assert kernels(1) == kernels(4)


@pytest.mark.parametrize(
    ("name", "objective", "reason"),
    [
        ("cumulative batch norm", None, "cannot be captured"),
        ("plain", Wasserstein, "cannot be captured"),
        ("layer used by some batches", None, "cannot be captured"),
        ("rebound buffer", None, "replaces a buffer"),
    ],
)
def test_what_a_graph_cannot_replay_is_left_to_the_loop(name, objective, reason):
    path, _ = both(WORKING[name](), random_federation(SIZES), objective)
    with pytest.raises(UnsupportedError, match=reason):
        select.check_against_loop(path, path.reference())


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("unused layer", LanesPath),
        ("gradient reversal", LanesPath),
        ("reentrant checkpoint", LoopPath),
        ("clamped weights", LoopPath),
        ("kept activations", LoopPath),
        ("backward hook", LoopPath),
    ],
)
def test_an_irregular_model_takes_lanes_if_a_graph_does_all_that_it_does(name, kind, monkeypatch):
    monkeypatch.setattr(select, "_has_lanes", lambda _: True)
    module, data = WORKING[name](), random_federation(SIZES)
    batch = (torch.from_numpy(it[:8]) for it in (data.features, data.labels))
    behaviour = examine(module, Loss(), *batch)
    assert behaviour.irregular

    def chosen(workload):
        return select.choose_path(replace(workload, behaviour=behaviour))[0]

    paths = [build_path(it, module, data, 8, device=DEVICE) for it in (chosen, LoopPath)]
    assert type(paths[0]) is kind
    if kind is LanesPath:
        assert_same(paths, module, schedule_for(data, 8, epochs=2, **EVERYTHING), None)


class NeedsFloat32(nn.Module):
    def forward(self, x):
        assert x.dtype == torch.float32
        return x


@pytest.mark.parametrize(
    ("middle", "task", "precision"),
    [
        (nn.ReLU(), "classification", "bf16"),
        (NeedsFloat32(), "classification", "tf32"),
        (nn.ReLU(), "regression", "tf32"),
    ],
)
def test_only_convolutional_classifiers_that_allow_it_take_bf16_unasked(
    middle, task, precision, monkeypatch
):
    monkeypatch.setattr(select, "_candidates", lambda workload: (select.lanes_for(workload), []))
    layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 2, 1), middle, nn.Flatten()
    module, data = nn.Sequential(*layers, nn.Linear(6, 3)), random_federation(SIZES)
    if task == "regression":
        module.append(nn.Linear(3, 1))
        data = Federation.from_arrays(data.features, data.features[:, 0], data.users.repeat(SIZES))
    path, _ = build_path(select.choose_path, module, data, 8, "auto", DEVICE)
    assert isinstance(path, LanesPath)
    assert path.precision == precision


def test_graphs_of_the_first_check_are_not_kept_and_a_later_failure_runs_eagerly(
    monkeypatch, capsys
):
    module, data = example("MLP with dropout", 8, [8, 3])
    paths = list(both(module, data))
    select.check_against_loop(paths[0], paths[0].reference())

    def failing(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(LanesPath.stream_type, "capture", failing)
    assert_same(paths, module, schedule_for(data, 8), None)
    assert capsys.readouterr().err.count("runs eagerly: out of memory") == 1
