"""Real Ray. Clusters take seconds to start, so each test asks several things of one."""

import ipaddress
import ntpath
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from torch import nn

import fedrobust as fr
from fedrobust.runtime import placement
from fedrobust.runtime.actors import ray_workers
from fedrobust.runtime.local_cluster import local_cluster
from fedrobust.runtime.workers import answer_all
from tests.algorithms.test_oracles import MyDitto, assert_matches_textbook
from tests.models.test_pretrained import with_backbone
from tests.simulation.test_metrics import assert_equals_scikit_learn, assert_padding_is_left_out
from tests.support.data import random_federation
from tests.support.oracles import DEVICE
from tests.support.processes import wait_until
from tests.support.runs import flat

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one session")]

CROWD = random_federation(np.random.default_rng(0).integers(1, 40, 640))


def with_dropout():
    return nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 3))


def simulate(model="mlp", **options):
    fixed = {"users_per_round": 300, "precision": "float32", "progress": False}
    return fr.simulate(CROWD, model, "minmax", **fixed | options)


@pytest.mark.usefixtures("no_report")
def test_300_users_a_round_repeat_exactly_and_leave_no_trace(tmp_path, monkeypatch):
    environment, first = dict(os.environ), simulate(rounds=3, workers=2, out=tmp_path / "a")
    monkeypatch.setattr("fedrobust.runtime.sharing.MIN_BYTES", 0)
    second = simulate(rounds=3, workers=2, out=tmp_path / "b")
    assert isinstance(CROWD.features.base, np.memmap)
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
def cluster(tmp_path_factory):
    """Its temporary folder has a path too long for a socket, as on many batch systems."""
    folder = tmp_path_factory.mktemp("long" * 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_TMPDIR", raising=False)
        patch.setenv("TMPDIR" if sys.platform == "linux" else "RAY_TMPDIR", str(folder))
        with local_cluster(2, int(DEVICE == "cuda")):
            yield folder


@pytest.mark.usefixtures("cluster")
class TestInACallersSession:
    def test_metrics_equal_scikit_learns(self):
        assert_equals_scikit_learn(workers=2)
        assert_padding_is_left_out(workers=1)

    def test_a_users_own_ditto_matches_its_textbook_form(self):
        assert_matches_textbook("ditto", MyDitto(), workers=2)

    def test_a_shared_backbone_with_baselines_and_corruption_agrees_with_in_process(self):
        strategies = ["local", "central", "fedavg:algorithm=scaffold,corrupt=random-labels"]
        options = {"rounds": 2, "split": "within", "progress": False}
        here, there = (
            fr.sweep(random_federation([9] * 6), with_backbone, strategies, workers=it, **options)
            for it in (0, 1)
        )
        assert len(there.results) == 3
        for ours, theirs in zip(here.results, there.results, strict=True):
            assert ours.users["loss"] == pytest.approx(theirs.users["loss"], rel=1e-4)

    @pytest.mark.parametrize("model", ["mlp", with_dropout])
    def test_ray_agrees_with_in_process_and_is_left_running(self, model):
        on_ray, in_process = (simulate(model, rounds=1, workers=count) for count in (2, 0))
        assert flat(on_ray.model) == pytest.approx(flat(in_process.model), abs=1e-6)
        assert on_ray.users["loss"] == pytest.approx(in_process.users["loss"], abs=1e-5)
        assert ray.is_initialized()

    def test_rays_files_stay_in_the_users_temporary_folder(self, cluster):
        assert list(cluster.glob("ray/session_*/logs/raylet.out"))

    def test_ray_finds_the_stub_file_by_unix_and_windows_rules(self):
        homes = ray.remote(lambda: [Path.home(), ntpath.expanduser("~")])
        for home in ray.get(homes.remote()):
            assert Path(home, "ray_bootstrap_config.yaml").exists()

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

    def test_a_worker_killed_in_mid_round_is_replaced_and_changes_no_bit(self, tmp_path, capsys):
        class Fatal(nn.Linear):
            def forward(self, x):
                with suppress(FileNotFoundError):
                    (tmp_path / "fuse").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
                return super().forward(x)

        def arm(report):
            if report.round == 2:
                (tmp_path / "fuse").touch()

        model, options = nn.Sequential(nn.Dropout(0.1), Fatal(6, 3)), {"rounds": 4, "workers": 2}
        unbroken, broken = simulate(model, **options), simulate(model, callbacks=[arm], **options)
        assert capsys.readouterr().err.count("A worker died") == 1
        assert np.array_equal(flat(broken.model), flat(unbroken.model))
        assert np.array_equal(broken.users["loss"], unbroken.users["loss"])

    def test_work_that_kills_every_worker_is_an_error_and_not_a_hang(self):
        with (
            ray_workers(placement.Placement("cpu", 1), lambda _: os._exit, None) as workers,
            pytest.raises(fr.FedrobustError, match="3 workers in a row died"),
        ):
            answer_all(workers, [1])

    def test_a_sweep_in_stretches_gives_each_run_its_own_result(self, monkeypatch):
        monkeypatch.setattr("fedrobust.simulation.scheduler.SECONDS_PER_WORKER_SEGMENT", 0)
        strategies = [
            "minmax:server_optimizer=adam",
            "flower.FedAvgM:server_momentum=0.5",
            "fedavg:lr=1e25",
        ]
        options = {"rounds": 6, "users_per_round": 5, "batch_size": 4, "progress": False}
        results, failures = fr.sweep(CROWD, "mlp", strategies, seeds=[1, 2], workers=2, **options)
        assert [(it.strategy, it.seed) for it in failures] == [
            (strategies[2], 1),
            (strategies[2], 2),
        ]
        assert len(results) == 4
        for result in results:
            strategy, seed = result.summary["strategy"], result.summary["seed"]
            alone = fr.simulate(CROWD, "mlp", strategy, seed=seed, workers=0, **options)
            assert np.array_equal(flat(result.model), flat(alone.model))

    def test_cpus_that_other_work_holds_are_refused_at_once(self, monkeypatch):
        monkeypatch.setattr("fedrobust.runtime.actors.SECONDS_TO_FREE_RESOURCES", 0.5)
        holder = ray.remote(num_cpus=1)(type("Holder", (), {})).remote()
        ray.get(holder.__ray_ready__.remote())
        wait_until(lambda: ray.available_resources().get("CPU") == 1)
        with pytest.raises(fr.InputError, match="only 1 CPUs"):
            simulate(workers=2)
        ray.kill(holder)

    def test_more_workers_than_the_session_holds_are_refused(self):
        with pytest.raises(fr.InputError, match="with 2 CPUs"):
            simulate(workers=3)

    def test_the_default_fits_the_session(self, monkeypatch):
        monkeypatch.setattr(placement, "usable_cores", lambda: 64)
        assert placement.place("cpu", None, placement.JobSize(100, 1e9, 1e9, 1000)).workers == 2
