"""The compiled step and its convolution. Without a GPU, Triton's interpreter runs the kernels."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

pytest.importorskip("triton")

from benchmarks.gpu_targets import LONG_RUN
from benchmarks.nets import NETS
from fedrobust.models.constants import Constant
from fedrobust.models.state import read_state
from fedrobust.training.cudnn import repeatable_cudnn
from fedrobust.training.paths import select
from fedrobust.training.paths.base import UnsupportedError, Workload
from fedrobust.training.paths.compiled import convolution, dealt, launches, path, stored
from fedrobust.training.paths.compiled.convolution import Convolutions
from fedrobust.training.paths.compiled.dealing import IDLE, deal
from fedrobust.training.paths.compiled.path import CompiledPath
from fedrobust.training.paths.lanes import Bf16LanesPath, LanesPath
from fedrobust.training.paths.loop import LoopPath
from tests.support.data import random_federation
from tests.support.oracles import DEVICE, schedule_for
from tests.training.paths.small_models import MODELS, small
from tests.training.paths.textbook import assert_each_user_matches, path_for

# As in `choose_path`, which would set the path aside.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
# One example, and last batches of one and three. The interpreter is slow.
SIZES = [1, 5, 3]
# Of 100 real writers, in batches of 16.
STEPS_PER_ROUND = 1450


@pytest.fixture
def traced_only(monkeypatch):
    """Like compiled code, a trace keeps its tensors and its numbers, and forgets all the Python."""
    monkeypatch.setattr(torch, "compile", lambda trace, **_: trace)


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(stored, "MIN_SIZE", 0)
    monkeypatch.setattr(stored, "MIN_SPREAD", 4)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 5))
def test_each_batch_is_dealt_once_and_a_users_follow_each_other_in_one_row(counts, width):
    steps = np.array(counts)
    firsts = 100 + steps.cumsum() - steps
    batches, rows, last_moments = deal(steps, firsts, width)
    assert sorted(batches[batches != IDLE]) == list(range(100, 100 + steps.sum()))
    for count, first, row, last in zip(steps, firsts, rows, last_moments, strict=True):
        assert batches[last + 1 - count : last + 1, row].tolist() == list(
            range(first, first + count)
        )
    assert batches.shape[1] == width
    assert len(batches) <= steps.sum() / width + steps.max()


def test_a_cohort_that_does_not_fit_is_dealt_group_after_group():
    module, data = small("CNN with BatchNorm")
    schedule = schedule_for(data, 4, lr=0.01, momentum=0.9, weight_decay=0.1)
    built = path_for(dealt.DealtPath, module, data, cohort=3)
    assert (len(built.workspaces[0].parameters), built.width) == (3, 2)
    assert_each_user_matches(built, module, data, schedule, 1e-3)


def assert_convolves_as_pytorch(images, weights, axes=(0, 0), **options):
    torch.manual_seed(0)
    shapes = (2, *images), (2, *weights), (2, weights[0])
    operands = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    given = [it[0] if axis is None else it for it, axis in zip(operands, (*axes, 0), strict=True)]
    with repeatable_cudnn():
        ours = torch.vmap(partial(Convolutions(), **options), (*axes, 0))(*given)
        theirs = torch.vmap(partial(torch.conv2d, **options), (*axes, 0))(*given)
        errors = torch.randn_like(theirs)
        found, expected = (
            [it, *torch.autograd.grad(it, operands, errors)] for it in (ours, theirs)
        )
    for first, second in zip(found, expected, strict=True):
        assert (first - second).norm() <= 1e-5 * second.norm()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=8)
@given(pairs(1, 5), pairs(3, 7), pairs(1, 3), pairs(1, 3), pairs(0, 2))
def test_the_convolution_and_its_gradients_on_any_stride_and_padding(
    channels, image, kernel, stride, padding
):
    shapes = (2, channels[0], *image), (channels[1], channels[0], *kernel)
    assert_convolves_as_pytorch(*shapes, stride=stride, padding=padding)


def test_the_convolution_over_several_tiles_and_splits(monkeypatch):
    monkeypatch.setattr(launches, "PLACES_PER_SPLIT", 64)
    assert_convolves_as_pytorch((2, 8, 9, 8), (3, 8, 3, 3), padding=1)
    assert_convolves_as_pytorch((1, 130, 2, 2), (130, 130, 1, 1))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ((2, 2, 3, 1), {"padding": "same"}),
        ((2, 2, 3, 1), {"padding": "valid", "stride": 2}),
        ((2, 2, 2, 2), {"padding": "same"}),
        ((2, 2, 2, 2), {"dilation": 2}),
        ((2, 1, 2, 2), {"groups": 2}),
        ((2, 2, 2, 2), {"axes": (0, None)}),
        ((2, 2, 2, 2), {"axes": (None, 0)}),
    ],
    ids=str,
)
def test_named_padding_shared_operands_and_what_is_left_to_pytorch(weights, options):
    assert_convolves_as_pytorch((2, 2, 4, 4), weights, **options)


@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize("name", [name for name in MODELS if name != "GRU"])
def test_the_traced_step_matches_a_plain_loop(name, monkeypatch):
    if DEVICE == "cpu" and name != "CNN with BatchNorm":  # the interpreter would take a minute
        monkeypatch.setattr(Convolutions, "__call__", staticmethod(torch.conv2d))
    module, data = small(name, sizes=SIZES)
    built = path_for(CompiledPath, module, data)
    assert_each_user_matches(built, module, data, schedule_for(data, 4, lr=0.02), 1e-3)


@pytest.mark.usefixtures("traced_only")
def test_the_traced_step_repeats_bit_for_bit_with_dropout_which_the_check_switches_off():
    module, data = small("transformer", dropout=0.3, sizes=SIZES)
    paths = [path_for(CompiledPath, module, data) for _ in range(2)]
    select.check_against_loop(paths[0], paths[0].reference())

    def change(built):
        return built.train(read_state(module), schedule_for(data, 4), np.ones(3)).change.on_host()

    first = change(paths[0]).parameters
    assert np.array_equal(first, change(paths[1]).parameters)
    with paths[0].without_dropout():
        assert np.abs(first - change(paths[0]).parameters).max() > 1e-3


@pytest.mark.usefixtures("traced_only")
def test_by_default_every_convolution_of_a_resnet_gets_bf16_operands(monkeypatch):
    seen = []

    def record(launch, users):
        seen.extend(tensor.dtype for tensor in launch.arguments[:2])
        launch.arguments[-1].zero_()

    monkeypatch.setattr(launches.Launch, "run", record)  # the interpreter has no bf16 products
    monkeypatch.setattr(Convolutions, "check", lambda *_: None)
    module, data = small("ResNet with BatchNorm", sizes=SIZES)
    built = path_for(CompiledPath, module, data, precision="auto")
    seen.clear()
    built.train(read_state(module), schedule_for(data, 4).select(np.array([0])), None)
    assert built.precision == "bf16"
    assert seen == [torch.bfloat16] * 2 * (3 * 6 - 1)  # the images need no gradient


def one_convolution():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2)
    module = nn.Sequential(*layers, nn.Linear(3, 3))
    module[5].bias = Constant(torch.randn(3), requires_grad=False)
    return module, random_federation(SIZES, (2, 3, 3))


@pytest.mark.slow
def test_inductor_compiles_the_step(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # saves probing for it
    module, data = one_convolution()
    built = path_for(CompiledPath, module, data)
    module[4].p = 0
    with built.without_dropout():
        assert_each_user_matches(built, module, data, schedule_for(data, 4, lr=0.02), 1e-3)
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch._inductor.config.deterministic


@pytest.mark.usefixtures("traced_only")
def test_each_operand_of_a_convolution_is_stored_once_for_all_its_readers(monkeypatch):
    traces = []
    monkeypatch.setattr(torch, "compile", lambda trace, **_: traces.append(trace) or trace)
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Conv2d(3, 3, 2)
    module, data = nn.Sequential(*layers, nn.Flatten()), random_federation(SIZES, (2, 3, 3))
    built = path_for(CompiledPath, module, data)
    assert_each_user_matches(built, module, data, schedule_for(data, 4, lr=0.02), 1e-3)

    nodes = traces[0].graph.nodes
    kernels = [it for it in nodes if str(it.target).startswith("fedrobust")]
    sources = {stored._source(operand) for it in kernels for operand in it.args[:2]}
    marks = {it for it in nodes if it.target is stored.force_stride_order}
    assert len(kernels) == 5
    assert all(it in marks or it.op == "placeholder" for it in sources)
    assert all(len(it.args[0].users) == 1 for it in marks)
    assert any(it.args[0].meta["val"].shape == (built.width, 3) for it in marks)  # a norm's mean


def test_the_logic_gets_another_start_where_rounding_has_spoilt_one(monkeypatch):
    starts = []

    def check(_, workload):
        starts.append(read_state(workload.module).parameters)
        if len(starts) < 3:
            raise UnsupportedError

    monkeypatch.setattr(path, "check_against_loop", check)
    module, data = one_convolution()
    path_for(path._check_logic, module, data)
    assert len({start.tobytes() for start in starts}) == len(starts) == 3
    assert np.array_equal(read_state(module).parameters, starts[0])


def failing(*_, **__):
    raise RuntimeError("out of memory")


def halved(plan):
    return lambda *given: plan(*given) / 2


@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize(
    ("target", "name", "replacement", "reason"),
    [
        (torch, "compile", lambda *_, **__: failing, "out of memory"),
        (path, "replayable", failing, "out of memory"),
        (path, "replayable", lambda *_: lambda: None, "disagrees with the per-user loop"),
        (dealt, "deal", lambda steps, *rest: deal(steps.clip(max=1), *rest), "disagrees"),
        (convolution, "_weight_gradient", halved(convolution._weight_gradient), "is wrong"),
    ],
    ids=["compiler", "capture", "empty graph", "logic", "kernel"],
)
def test_any_failure_sets_the_path_aside(target, name, replacement, reason, monkeypatch):
    monkeypatch.setattr(select, "_candidates", lambda _: ([CompiledPath], []))
    monkeypatch.setattr(target, name, replacement)
    chosen, reasons = path_for(select.choose_path, *one_convolution())
    assert isinstance(chosen, LoopPath)
    assert reasons[0].startswith("compiled batched step set aside")
    assert reason in reasons[0]


@pytest.mark.parametrize(
    ("model", "rounds", "options", "expected"),
    [
        ("cnn-batchnorm", LONG_RUN, {}, CompiledPath),
        ("resnet20-batchnorm", LONG_RUN, {}, CompiledPath),
        ("resnet20-batchnorm", 300, {}, Bf16LanesPath),
        ("cnn-batchnorm", LONG_RUN, {"task": "regression"}, LanesPath),
        ("cnn-batchnorm", LONG_RUN, {"task": "regression", "precision": "bf16"}, CompiledPath),
        ("cnn-batchnorm", LONG_RUN, {"precision": "float32"}, LanesPath),
        ("cnn-batchnorm", LONG_RUN, {"format_1": True}, select.VmappedPath),
        ("tanh-mlp", LONG_RUN, {}, select.VmappedPath),
    ],
)
def test_what_follows_the_fused_kernels_on_a_gpu(model, rounds, options, expected):
    options = {"precision": "auto", "user_steps": rounds * STEPS_PER_ROUND} | options
    task = options.pop("task", "classification")
    on_a_gpu = SimpleNamespace(device=torch.device("cuda"), task=task)
    candidates, _ = select._candidates(Workload(NETS[model](), on_a_gpu, 16, 100, **options))
    assert candidates[1] is expected
