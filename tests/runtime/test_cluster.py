"""A real two-node Ray cluster on loopback, the job line, and the network."""

import ipaddress
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
import torch

from fedrobust.runtime.local_cluster import QUIET_ENVIRONMENT, offline_home
from tests.support.data import handwriting
from tests.support.files import ROOT, manual_page
from tests.support.processes import free_port, listens, stop_tree, wait_until
from tests.support.runs import read_csv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two nodes")]

RAY = str(Path(sys.executable).with_name("ray"))

# The nodes cannot import this file, and it notes which of them run it, with which fedrobust.
MODEL = """
import os, pathlib, ray, torch, fedrobust

class Noting(torch.nn.Linear):
    def forward(self, x):
        if node := os.environ.get("NODE"):
            pathlib.Path({folder!r}, node).write_text(fedrobust.__file__)
        return super().forward(x)
"""
# `ray start --address` refuses to join while Ray is held to loopback.
SECOND_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict.fromkeys(["node_manager_port", "min_worker_port", "max_worker_port"], 0)
options = {"num_cpus": 1, "num_gpus": int(sys.argv[2]), **ports}
options["dashboard_agent_listen_port"] = None
node = Node(RayParams(gcs_address=sys.argv[1], include_log_monitor=False, **options))
print("Ray runtime started")
signal.pause()
"""
DRIVER = """
import os, signal, sys, numpy as np, psutil, torch, fedrobust as fr
from only_here import Noting

address, second = sys.argv[1], psutil.Process(int(sys.argv[2]))
x = np.random.default_rng(0).normal(size=(900, 6))
data = fr.Federation.from_arrays(x, x[:, 0] > 0, np.arange(900) % 40)
model = torch.nn.Sequential(torch.nn.Dropout(0.1), Noting(6, 2))
models = {}

def lose_a_node(report):
    if report.round == 2:
        for process in [*second.children(recursive=True), second]:
            process.kill()

def run(name, **options):
    keep = lambda it: models.update({f"{name}{it.round}": it.model[1].weight.detach().numpy()})
    callbacks = [keep, *options.pop("then", [])]
    fr.simulate(data, model, "minmax", rounds=5, callbacks=callbacks, **options)

run("here", workers=0)
run("cluster", ray_address=address)
run("broken", ray_address=address, then=[lose_a_node])
np.savez("models.npz", **models)
"""


class Cluster:
    def __init__(self, home, folder):
        self.environment = os.environ | QUIET_ENVIRONMENT | {"HOME": home}
        self.environment["PATH"] = f"{Path(RAY).parent}{os.pathsep}{os.environ['PATH']}"
        self.folder, self.port, self.dashboard, self.nodes = folder, free_port(), free_port(), []
        self.address = f"127.0.0.1:{self.port}"

    def add(self, *command):
        name = f"node{len(self.nodes)}"
        (self.folder / f"{name}-home").mkdir()
        with (log := self.folder / f"{name}.log").open("w") as file:
            node = subprocess.Popen(
                command,
                env=self.environment
                | {"NODE": name, "PYTHONUNBUFFERED": "1", "RAY_worker_niceness": "0"},
                cwd=self.folder / f"{name}-home",
                stdout=file,
                stderr=file,
            )
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()

    def knows_who_is_alive(self):
        with urlopen(f"http://127.0.0.1:{self.dashboard}/api/v0/nodes") as reply:
            known = json.load(reply)["data"]["result"]["result"]
        alive = sum(node.poll() is None for node in self.nodes)
        return sum(node["state"] == "ALIVE" for node in known) == alive


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with offline_home() as home:
        cluster = Cluster(home, tmp_path_factory.mktemp("cluster"))
        try:
            flags = f"""--head --block --num-cpus=1 --num-gpus=0 --temp-dir={home}
                --port={cluster.port} --dashboard-port={cluster.dashboard}
                --ray-client-server-port={free_port()} --dashboard-agent-listen-port={free_port()}
                --min-worker-port=0 --max-worker-port=0"""
            cluster.add(RAY, "start", *flags.split())
            wait_until(lambda: listens(cluster.dashboard))
            yield cluster
        finally:
            for node in cluster.nodes:
                stop_tree(node)


def submit_job(cluster, tmp_path, flags=""):
    """Run the documented line, on small data."""
    np.savez(tmp_path / "hand.npz", **handwriting())
    line = re.search(r"ray job submit (.*\\\n)*.*", manual_page("clusters.md"))[0]
    assert "--data femnist" in line
    line = (
        line.replace("\\\n", "")
        .replace(":8265", f":{cluster.dashboard}")
        .replace("/results", str(tmp_path))
        .replace("--data femnist", f"--data {tmp_path}/hand.npz")
    )
    small = "--model linear --rounds 2 --strategy minmax --seed 0"
    return subprocess.run(
        shlex.split(f"{line} {small} {flags}"),
        env=cluster.environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_the_documented_job_line_runs_the_script_on_the_cluster(cluster, tmp_path):
    done = submit_job(cluster, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 Ray worker on 1 node" in done.stdout
    assert len({row["user"] for row in read_csv(next(tmp_path.glob("*/users.csv")))}) == 12


def test_two_nodes_share_the_work_and_losing_one_changes_no_bit(cluster, tmp_path):
    cluster.add(sys.executable, "-c", SECOND_NODE, cluster.address, "0")
    (tmp_path / "only_here.py").write_text(MODEL.format(folder=str(tmp_path)))
    command = [sys.executable, "-c", DRIVER, cluster.address, str(cluster.nodes[1].pid)]
    done = subprocess.run(
        command, env=cluster.environment, cwd=tmp_path, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert "2 Ray workers on 2 nodes with 2 CPUs" in done.stderr
    assert "A worker died" in done.stderr
    for node in ("node0", "node1"):
        assert "py_modules_files" in (tmp_path / node).read_text()
    models = np.load(tmp_path / "models.npz")
    assert models["cluster1"] == pytest.approx(models["here1"], abs=1e-6)
    assert np.array_equal(models["broken5"], models["cluster5"])


@pytest.mark.exhaustive
def test_a_job_may_ask_for_a_gpu_that_only_another_node_has(cluster, tmp_path):
    """The node only claims a card, so the run gets as far as the worker's trial of it."""
    if torch.cuda.is_available():
        pytest.skip("needs a head without a GPU")
    cluster.add(sys.executable, "-c", SECOND_NODE, cluster.address, "1")
    wait_until(cluster.knows_who_is_alive)  # or the job may go to a node that a test has killed
    printed = submit_job(cluster, tmp_path, "--device cuda").stdout
    assert "cuda, 1 Ray worker on" in printed
    assert re.search(r"(?s)a worker could not start.*finds no GPU", printed)


def can_trace():
    tools = all(map(shutil.which, ("strace", "unshare", "ip")))
    return (
        tools
        and not subprocess.run(["unshare", "-n", "strace", "true"], capture_output=True).returncode
    )


@pytest.mark.skipif(not can_trace(), reason="needs strace, iproute2 and the right to unshare")
def test_a_local_run_binds_and_connects_to_loopback_only(tmp_path):
    np.savez(tmp_path / "hand.npz", **handwriting())
    run = f"{sys.executable} -m fedrobust run --data hand.npz --model linear --rounds 3 --workers 2"
    trace = "strace -f --seccomp-bpf -qq -o trace -e trace=bind,connect,sendto,sendmsg,sendmmsg"
    untouched = {k: v for k, v in os.environ.items() if not k.startswith(("FLWR_", "RAY_"))}
    command = ["unshare", "-n", "sh", "-c", f"ip link set lo up && {trace} {run}"]
    subprocess.run(command, env=untouched, cwd=tmp_path, check=True, timeout=400)
    found = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert len(found) > 10
    assert {
        it for it in found if not ipaddress.ip_address(it.removeprefix("::ffff:")).is_loopback
    } == set()
