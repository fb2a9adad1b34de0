"""The fused kernels and tiles that only some shapes or some data reach."""

import numpy as np
import pytest
import torch
from torch import nn

import fedrobust as fr
from fedrobust.models.building import build_model
from fedrobust.training.paths.fused.cpu import dense
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.paths.select import check_against_loop
from tests.support.data import random_federation
from tests.support.oracles import DEVICE, assert_matches_textbook, build_path, schedule_for

GPU_PATH = "fedrobust.training.paths.fused.gpu.path"


@pytest.fixture
def triton_path():
    return pytest.importorskip(GPU_PATH).TritonPath


@pytest.mark.slow
def test_an_unpooled_first_convolution_and_a_large_linear_layer():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 16, (2, 3), padding=(0, 1)), nn.ReLU(), nn.Flatten(), nn.Linear(1008, 130)
    )
    data = random_federation([13, 1, 6], (3, 8, 9))
    path = build_path(NumbaPath, module, data, 10)
    assert dense.is_narrow(path.chain[0].block)
    assert dense.is_large(path.chain[1].block)
    assert_matches_textbook(path, module, data, schedule_for(data, 10, lr=0.01))


@pytest.mark.parametrize("stored", [np.uint8, np.float32])
def test_the_gpu_scales_each_feature_and_fills_gaps(triton_path, stored):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(24, 3))
    x = np.random.default_rng(0).integers(0, 256, (8, 3, 4, 5)).astype(stored)
    data = fr.Federation.from_arrays(x, np.arange(8) % 3, np.arange(8) // 4)
    path = build_path(triton_path, module, data, 4, device=DEVICE)
    path.examples.factor.uniform_(0, 0.02)
    path.examples.offset.normal_()
    if stored is np.float32:
        path.examples.features[::2, 1] = torch.nan
        path.examples.has_gaps = True
    assert path.examples.features.dtype == torch.from_numpy(x).dtype
    check_against_loop(path, path.reference())


@pytest.mark.slow
def test_the_searched_tiles_on_the_papers_network(triton_path, monkeypatch):
    if DEVICE == "cpu":  # the interpreter cannot multiply bfloat16
        monkeypatch.setattr(f"{GPU_PATH}.HALF", torch.float16)
    monkeypatch.setattr(f"{GPU_PATH}.MAX_EXAMPLES_PER_EVALUATION", 16)
    module, data = build_model("convnet", (1, 28, 28), 62, 0), random_federation([16], (1, 28, 28))
    path = build_path(triton_path, module, data, 16, "bf16", DEVICE, cohort=32)
    assert [launch.constants["TWINDOWS"] for launch in path.step_launches[:2]] == [16, 64]
    assert_matches_textbook(path, module, data, schedule_for(data, 16), tolerance=0.15)
