"""Real Ray. Clusters take seconds to start, so each test asks several things of one."""

import ipaddress
import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
import ray
from torch import nn

import fedrobust as fr
from fedrobust.runtime import placement
from fedrobust.runtime.actors import gpu_share, ray_workers
from fedrobust.runtime.local_cluster import local_cluster
from tests.helpers import DEVICE, flat, random_federation

CROWD = random_federation(np.random.default_rng(0).integers(1, 40, 640))


def simulate(model="mlp", **options):
    fixed = {"users_per_round": 300, "precision": "float32", "progress": False}
    return fr.simulate(CROWD, model, "minmax", **fixed | options)


def test_300_users_a_round_repeat_exactly_and_leave_no_trace(tmp_path):
    environment = dict(os.environ)
    first, second = (simulate(rounds=3, workers=2, out=tmp_path / name) for name in "ab")
    assert np.array_equal(flat(first.model), flat(second.model))
    assert (tmp_path / "a/users.csv").read_bytes() == (tmp_path / "b/users.csv").read_bytes()
    assert not ray.is_initialized()
    ours = {
        name
        for name in environment.keys() | os.environ
        if name.startswith(("RAY_", "HOME", "PYTHONPATH"))
    }
    assert {name for name in ours if os.environ.get(name) != environment.get(name)} <= {
        "RAY_CLIENT_MODE"
    }


@pytest.fixture(scope="class")
def cluster():
    with local_cluster(2, int(DEVICE == "cuda")):
        yield


@pytest.mark.usefixtures("cluster")
class TestInACallersSession:
    @pytest.mark.parametrize("model", ["mlp", nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 3))])
    def test_ray_agrees_with_in_process_and_is_left_running(self, model):
        on_ray, in_process = (simulate(model, rounds=1, workers=count) for count in (2, 0))
        assert flat(on_ray.model) == pytest.approx(flat(in_process.model), abs=1e-6)
        assert on_ray.users["loss"] == pytest.approx(in_process.users["loss"], abs=1e-5)
        assert ray.is_initialized()

    def test_every_listener_is_on_loopback(self):
        sockets = []
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):  # an earlier test's actor, on its way out
                sockets += process.net_connections()
        addresses = [socket.laddr.ip for socket in sockets if socket.status == "LISTEN"]
        assert len(addresses) > 2
        for address in addresses:
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback

    def test_a_client_without_the_token_is_refused(self):
        address = ray.get_runtime_context().gcs_address
        code = f"import ray; ray._raylet.GcsClient({address!r}).internal_kv_keys(b'', None, 5)"
        stranger = os.environ | {"RAY_AUTH_TOKEN": "guess", "RAY_py_gcs_connect_timeout_s": "2"}
        member, outsider = (
            subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
            for environment in (os.environ, stranger)
        )
        assert member.returncode == 0
        assert outsider.returncode != 0

    def test_a_dead_worker_is_an_error_and_not_a_hang(self):
        with (
            ray_workers(placement.Placement("cpu", 1), lambda *_: os._exit, None) as workers,
            pytest.raises(fr.FedrobustError, match="worker 0 died"),
        ):
            workers.submit(0, 1)()

    def test_more_workers_than_the_session_holds_are_refused(self):
        with pytest.raises(fr.InputError, match="with 2 CPUs"):
            simulate(workers=3)

    def test_the_default_fits_the_session(self, monkeypatch):
        monkeypatch.setattr(placement, "usable_cores", lambda: 64)
        assert placement.place("cpu", None, placement.Job(100, 1e9, 1e9, 1000)).workers == 2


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
    ],
)
def test_the_default_is_ray_where_it_pays(monkeypatch, cores, change, workers):
    monkeypatch.setattr(placement, "usable_cores", lambda: cores)
    job = placement.Job(30, examples_per_round=6000, examples_in_all=1e6, parameters=115_000)
    assert placement.place("cpu", None, job._replace(**change)).workers == workers


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("max 100000", 64)])
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(placement, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert placement.usable_cores() == cores
