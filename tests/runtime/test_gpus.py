"""Cards that PyTorch counts but cannot use. They are only pretended: the trial really fails."""

import pytest
import torch

import fedrobust as fr
from fedrobust.runtime import gpus, placement

LARGE = placement.JobSize(30, 6000, examples_in_all=1e6, parameters=115_000)


def no_driver():
    raise RuntimeError("Found no NVIDIA driver on your system")


@pytest.fixture(params=["the driver is too old", "the build has no code for it"])
def unusable_card(request, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    if not torch.backends.cuda.is_built():  # so that it fails where and as a CUDA build does
        monkeypatch.setattr(torch.cuda, "_lazy_init", no_driver)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    if "no code" in request.param:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(placement, "usable_cores", lambda: 4)
    gpus.local_gpus.cache_clear()
    placement._say_once.cache_clear()
    yield
    gpus.local_gpus.cache_clear()


@pytest.mark.usefixtures("unusable_card")
def test_auto_keeps_the_cpu_workers_and_says_why_and_cuda_is_refused(capsys):
    for _ in range(2):
        assert placement.place("auto", None, LARGE) == placement.Placement("cpu", 4)
    assert capsys.readouterr().err.count("Using the CPU: PyTorch cannot use GPU 0") == 1
    with pytest.raises(fr.InputError, match="cuda was asked for, but PyTorch cannot use GPU 0"):
        placement.place("cuda", None, LARGE)


def test_asking_for_the_cpu_tries_no_card():
    gpus.local_gpus.cache_clear()
    placement.place("cpu", None, LARGE)
    assert gpus.local_gpus.cache_info().misses == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_working_cards_are_all_counted():
    assert gpus.local_gpus() == (torch.cuda.device_count(), "")
