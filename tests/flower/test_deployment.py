"""`clients/` and `server/` under a real SuperLink on loopback: deployed, and simulated."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.runtime.local_cluster import QUIET_ENVIRONMENT, offline_home
from tests.support.data import handwriting
from tests.support.files import ROOT
from tests.support.processes import free_port, listens, stop_tree, wait_until
from tests.support.runs import flat

pytestmark = pytest.mark.slow

ARRAYS = handwriting()

# Each message gets a new process. These are forked with the libraries loaded, but nothing of ours.
FORKING_SUPEREXEC = """#!/usr/bin/env python
import multiprocessing, sys, types
from flwr.supercore.cli import flower_superexec
from flwr.supercore.superexec.executor import subprocess_executor
from flwr.supernode.cli import flwr_clientapp

def run(command):
    sys.argv = command
    flwr_clientapp()

if __name__ == "__main__":
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["flwr.supercore.cli", "flwr.supernode.cli", "numba", "torch"])
    launch = lambda command: forks.Process(target=run, args=[command]).start()
    subprocess_executor.subprocess = types.SimpleNamespace(Popen=launch)
    flower_superexec()
"""


class Flower:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.link = folder, stack, free_port()
        self.environment = os.environ | QUIET_ENVIRONMENT
        self.environment |= {
            "HOME": stack.enter_context(offline_home()),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_HOME": str(folder),
        }
        (folder / "config.toml").write_text(
            '[superlink]\ndefault = "test"\n'
            f'[superlink.test]\naddress = "127.0.0.1:{self.link}"\ninsecure = true\n'
        )
        np.savez(folder / "all.npz", **ARRAYS)

    def start(self, name, port, *flags):
        daemon = subprocess.Popen(
            [name, "--insecure", "--host", "127.0.0.1", "--port", str(port), *flags],
            env=self.environment | {"FLWR_HOME": str(self.folder / str(port))},
            cwd=self.folder,
        )
        self.stack.callback(stop_tree, daemon)
        wait_until(lambda: listens(self.link))

    def fork_client_apps(self):
        """Holds for the daemons that start after it."""
        script = self.folder / "flower-superexec"
        script.write_text(FORKING_SUPEREXEC)
        script.chmod(0o755)
        self.environment["PATH"] = f"{self.folder}{os.pathsep}{self.environment['PATH']}"

    def run_and_compare(self, config="", *flags):
        out = self.folder / "out"
        config += f" model='linear' classes=4 rounds=2 users-per-round=4 lr=0.01 out='{out}'"
        app = ROOT
        command = ["flwr", "run", app, "test", "--stream", "--run-config", config.strip(), *flags]
        subprocess.run(command, env=self.environment, check=True, timeout=400)

        options = {"rounds": 2, "users_per_round": 4, "lr": 0.01, "device": "cpu"}
        ours = fr.simulate(fr.load(self.folder / "all.npz"), "linear", "superquantile", **options)
        theirs = flat(fr.load_model(out).model)
        assert np.abs(theirs).max() > 1e-4
        assert theirs == pytest.approx(flat(ours.model), abs=1e-7)
        (run,) = json.loads((out / "summary.json").read_text())["runs"]
        assert run["mean_error"] == ours.summary["mean_error"]


@pytest.fixture
def flower(tmp_path):
    with ExitStack() as stack:
        yield Flower(tmp_path, stack)


def test_two_supernodes_with_their_own_users_give_the_model_of_the_simulation(flower):
    flower.start("flower-superlink", flower.link)
    flower.fork_client_apps()
    for node in range(2):
        own = ARRAYS["writer"] % 2 == node
        theirs = {key: ARRAYS[key][own] for key in ("images", "labels", "writer")}
        np.savez(flower.folder / f"node{node}.npz", **ARRAYS | theirs)
        config = f"partition-id={node} data='{flower.folder}/node{node}.npz' device='cpu'"
        link = ["--superlink", f"127.0.0.1:{flower.link}"]
        flower.start("flower-supernode", free_port(), *link, "--node-config", config)
    flower.run_and_compare()


def test_flwr_run_in_flowers_simulation_runtime(flower):
    flower.start("flower-superlink", flower.link, "--simulation")
    federation = "num-supernodes=2 client-resources-num-cpus=1 init-args-num-cpus=1"
    flower.run_and_compare(f"data='{flower.folder}/all.npz'", "--federation-config", federation)
