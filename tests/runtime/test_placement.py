"""How many workers a job gets, and their shares of GPUs."""

import os

import pytest

from fedrobust.runtime import placement
from fedrobust.runtime.actors import gpu_share
from fedrobust.runtime.gpus import Gpus


@pytest.mark.parametrize(("workers", "gpus"), [(1, 1), (3, 1), (7, 1), (3, 2), (2, 4)])
def test_gpu_shares_fit_every_worker_and_spread_them_evenly(workers, gpus):
    assert int(1 / gpu_share(workers, gpus)) == -(-workers // gpus)


@pytest.mark.parametrize(
    ("cores", "change", "workers"),
    [
        (2, {}, 2),
        (64, {}, 10),
        (1, {}, 0),
        (8, {"users_per_round": 1}, 0),
        (8, {"examples_in_all": 10_000}, 0),
        (8, {"examples_per_round": 2000}, 0),
        (8, {"parameters": 100}, 0),
        (8, {"examples_per_round": 500, "examples_in_all": 5e4, "positions": 80}, 8),
        (8, {"examples_per_round": 500, "examples_in_all": 5e3, "positions": 80}, 0),
        (8, {"parameters": 100, "runs": 20}, 8),
        (8, {"examples_in_all": 10_000, "runs": 20}, 0),
    ],
)
def test_the_default_is_ray_where_it_pays(monkeypatch, cores, change, workers):
    monkeypatch.setattr(placement, "usable_cores", lambda: cores)
    job = placement.JobSize(30, examples_per_round=6000, examples_in_all=1e6, parameters=115_000)
    assert placement.place("cpu", None, job._replace(**change)).workers == workers


@pytest.mark.parametrize(
    ("gpus", "change", "workers"),
    [
        (1, {}, 3),
        (2, {}, 6),
        (8, {}, 16),
        (1, {"runs": 1}, 0),
        (1, {"examples_in_all": 1e7}, 0),
        (1, {"parameters": 10**7}, 0),
        (2, {"data_bytes": 10**10}, 2),
    ],
)
def test_a_long_sweep_of_a_small_model_shares_each_card(monkeypatch, gpus, change, workers):
    monkeypatch.setattr(placement, "usable_cores", lambda: 16)
    monkeypatch.setattr(placement, "local_gpus", lambda: Gpus(gpus))
    job = placement.JobSize(100, 22_000, examples_in_all=7e8, parameters=115_000, runs=30)
    found = placement.place("auto", None, job._replace(**change))
    assert (found.device, found.workers, found.whole_runs) == ("cuda", workers, workers > 0)


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("max 100000", 64)])
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(placement, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert placement.usable_cores() == cores
