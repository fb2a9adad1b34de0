"""`clients/` and `server/` under a real SuperLink and two real SuperNodes, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import fedrobust as fr
from tests.helpers import handwriting


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(port):
    for _ in range(600):
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail(f"nothing listens on port {port}")


def test_a_deployment_gives_the_model_of_the_simulation(tmp_path):
    arrays, link = handwriting(), free_port()
    np.savez(tmp_path / "all.npz", **arrays)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_HOME": str(tmp_path),
    }
    (tmp_path / "config.toml").write_text(
        '[superlink]\ndefault = "test"\n'
        f'[superlink.test]\naddress = "127.0.0.1:{link}"\ninsecure = true\n'
    )
    with ExitStack() as stack:

        def start(name, port, *flags):
            daemon = subprocess.Popen(
                [name, "--insecure", "--host", "127.0.0.1", "--port", str(port), *flags],
                env=environment | {"FLWR_HOME": str(tmp_path / str(port))},
                cwd=tmp_path,
                start_new_session=True,
            )
            stack.callback(daemon.wait)
            stack.callback(os.killpg, daemon.pid, signal.SIGKILL)

        start("flower-superlink", link)
        wait_for(link)
        for node in range(2):
            own = arrays["writer"] % 2 == node
            theirs = {key: arrays[key][own] for key in ("images", "labels", "writer")}
            np.savez(tmp_path / f"node{node}.npz", **arrays | theirs)
            config = f"partition-id={node} data='{tmp_path}/node{node}.npz' device='cpu'"
            start(
                "flower-supernode",
                free_port(),
                "--superlink",
                f"127.0.0.1:{link}",
                "--node-config",
                config,
            )
        config = f"model='linear' classes=4 rounds=2 users-per-round=4 lr=0.01 out='{tmp_path}/out'"
        command = [
            "flwr",
            "run",
            Path(__file__).parents[2],
            "test",
            "--stream",
            "--run-config",
            config,
        ]
        subprocess.run(command, env=environment, check=True, timeout=400)

    (run,) = json.loads((tmp_path / "out/summary.json").read_text())["runs"]
    deployed = load_file(tmp_path / "out" / run["folder"] / "model.safetensors")["1.weight"]
    options = {"rounds": 2, "users_per_round": 4, "lr": 0.01, "device": "cpu", "progress": False}
    simulated = fr.simulate(fr.load(tmp_path / "all.npz"), "linear", "superquantile", **options)
    assert deployed.abs().max() > 1e-4
    assert deployed.numpy() == pytest.approx(simulated.model[1].weight.detach().numpy(), abs=1e-7)
    assert run["mean_error"] == simulated.summary["mean_error"]
