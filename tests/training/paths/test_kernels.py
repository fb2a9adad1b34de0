"""The fused kernels against autograd. Without a GPU, Triton's interpreter runs the GPU's."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from fedrobust.models.building import build_model
from fedrobust.models.state import read_state
from fedrobust.training.paths.fused.cpu.machine import HAS_BF16, specialized
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from tests.support.data import random_federation, random_network
from tests.support.files import ROOT
from tests.support.oracles import DEVICE, assert_matches_textbook, build_path, schedule_for


@pytest.fixture
def triton_path():
    pytest.importorskip("triton")
    from fedrobust.training.paths.fused.gpu.path import TritonPath

    return TritonPath


@pytest.fixture(params=["numba", "triton"])
def build(request):
    if request.param == "numba":
        return lambda *arguments, **options: build_path(NumbaPath, *arguments, **options)
    kind = request.getfixturevalue("triton_path")
    return lambda *arguments, **options: build_path(kind, *arguments, device=DEVICE, **options)


# Each takes seconds to compile. After a change to the kernels, ask for more.
SEEDS = range(int(os.environ.get("RANDOM_NETWORKS", 7)))
EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


@pytest.mark.parametrize(
    "seed", [pytest.param(it, marks=() if it in (0, 2, 3) else EXHAUSTIVE) for it in SEEDS]
)
def test_one_step_matches_autograd_on_random_shapes(build, seed):
    module, shape, classes = random_network(seed)
    batch_size = (1, 5, 10, 16, 20)[seed % 5]
    data = random_federation([batch_size, -(-batch_size // 2)], shape, classes, seed)
    path = build(module, data, batch_size)
    assert_matches_textbook(path, module, data, schedule_for(data, batch_size))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convnet", "linear", "mlp"])
def test_reference_networks_over_two_epochs_with_short_batches(build, name):
    module = build_model(name, (1, 28, 28), 62, seed=0)
    data = random_federation([1, 6], (1, 28, 28), 62, seed=17)  # no near-ties in pooling
    path = build(module, data, 4)
    assert_matches_textbook(path, module, data, schedule_for(data, 4, epochs=2, lr=0.01))


def test_a_cohort_larger_than_a_group_repeats_bit_for_bit(build):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))
    data = random_federation([3, 9, 1, 4, 5, 2, 8], (1, 6, 6))
    path, schedule = build(module, data, 4, cohort=3), schedule_for(data, 4)
    assert len(path.workspaces[0].parameters) == 3
    assert_matches_textbook(path, module, data, schedule)
    first, second = (path.train(read_state(module), schedule, np.ones(7)) for _ in range(2))
    assert np.array_equal(first.change.on_host().parameters, second.change.on_host().parameters)


def half_precision_case():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 20, 3, padding=1),
        nn.Flatten(), nn.Linear(320, 5),
    )  # fmt: skip
    return module, random_federation([12, 5], (1, 10, 10), 5)


def assert_rounded_but_right(path, module, data):
    schedule = schedule_for(data, 8)
    assert path.precision == "bf16"
    assert_matches_textbook(path, module, data, schedule, tolerance=0.1)
    with pytest.raises(AssertionError):
        assert_matches_textbook(path, module, data, schedule)


@pytest.mark.skipif(not HAS_BF16, reason="needs AVX-512 BF16")
def test_bf16_on_the_cpu():
    module, data = half_precision_case()
    assert_rounded_but_right(build_path(NumbaPath, module, data, 8, "bf16"), module, data)


def test_half_precision_on_the_gpu(triton_path, monkeypatch):
    if DEVICE == "cpu":  # the interpreter cannot multiply bfloat16
        monkeypatch.setattr("fedrobust.training.paths.fused.gpu.path.HALF", torch.float16)
    module, data = half_precision_case()
    path = build_path(triton_path, module, data, 8, "auto", DEVICE)
    assert_rounded_but_right(path, module, data)

    weights, step, *_ = path.workspaces[0]
    before = weights[0].clone()
    step(torch.arange(8, device=DEVICE)[None], torch.full((1, 8), 0.1, device=DEVICE))
    assert (weights[0] - before).norm() > 0.1
    assert torch.equal(path._operands[0], weights[0].to(path._operands.dtype))


def run_apart(arguments, **changes):
    environment = {key: value for key, value in (os.environ | changes).items() if value is not None}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.usefixtures("triton_path")
@pytest.mark.slow
def test_gpu_kernels_compile_for_sm_80_and_sm_90():
    script = ["-m", "tests.training.paths.compile_kernels"]
    report = run_apart(script, TRITON_INTERPRET=None, TRITON_DEFAULT_FP_FUSION="0")
    fused = "forward", "loss_gradient", "input_gradient", "weight_step", "finish_step"
    for kernel in (*fused, "convolve", "image_gradient", "weight_gradient"):
        assert f"sm_80 {kernel}" in report
        assert f"sm_90 {kernel}" in report


# The host claims bf16, so that the test means the same on every CPU.
GENERIC_CPU = """
import numba.core.codegen
numba.core.codegen.get_host_cpu_features = lambda: "+avx,+avx512f,+avx512bf16"
from fedrobust.training.paths.fused.cpu import machine
print(machine.LANES, machine.HAS_BF16)
"""


def test_a_generic_cpu_gets_none_of_the_hosts_instructions():
    report = run_apart(["-c", GENERIC_CPU], NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=None)
    assert report.split() == ["4", "False"]


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_are_cached_if_any_folder_is_writable_and_run_if_none_is(writable, monkeypatch):
    def refuse(self):
        raise PermissionError

    def add(array):
        array[0] += amount

    if not writable:  # permissions would not stop root
        monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    amount, array = 2, np.ones(1)
    kernel = specialized(add)
    kernel(array)
    assert array[0] == 3
    assert (kernel.stats.cache_path is not None) == writable


@pytest.mark.skipif(not HAS_BF16, reason="the other tests already run on a narrower CPU")
@pytest.mark.slow
@pytest.mark.exhaustive
def test_cpu_kernels_with_avx2_tiles():
    tests = ["-m", "pytest", __file__, "-k", "numba and (convnet or random_shapes)"]
    features = "+avx,+avx2,+fma"
    report = run_apart(
        tests, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features, RANDOM_NETWORKS="3"
    )
    assert "4 passed" in report
