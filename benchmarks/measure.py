"""Starts a trial's processes, and measures them from outside."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.trial import Trial, gpu_bytes
from fedrobust.runtime.local_cluster import QUIET_ENVIRONMENT, offline_home
from fedrobust.runtime.placement import usable_cores

# Reading a process's proportional memory is slow, and would disturb the timing if done often.
SECONDS_BETWEEN_SAMPLES = 1.0


class Measurement(NamedTuple):
    """The first round includes warm-up, so the median leaves it out."""

    seconds_per_round: float
    seconds_to_first_round: float
    peak_bytes: int
    peak_gpu_bytes: int
    loss: float
    path: str


def measure(trial: Trial) -> Measurement:
    contender, log = trial.contender, trial.folder / "log"
    description = json.dumps(asdict(trial), default=str)
    copies = (contender.processes or 1) if contender.simulator == "pfl" else 1
    environment = os.environ | {"PFL_PYTORCH_DEVICE": trial.device}
    if trial.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with ExitStack() as stack:
        if contender.simulator == "flower":
            environment |= QUIET_ENVIRONMENT | {"HOME": stack.enter_context(offline_home())}
            environment |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
        if copies > 1:
            environment |= {
                "PFL_WORKER_ADDRESSES": ",".join([f"127.0.0.1:{_free_port()}"] * copies),
                "GLOO_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": str(max(1, usable_cores() // copies)),
            }
        output, idle_gpu, started = (
            stack.enter_context(log.open("w")),
            gpu_bytes(trial.device),
            time.time(),
        )
        processes = [
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "benchmarks.trial",
                    description,
                    trial.folder / f"{rank}.json",
                ],
                env=environment | {"PFL_WORKER_RANK": str(rank)},
                cwd=Path(__file__).parents[1],
                stdout=output,
                stderr=output,
            )
            for rank in range(copies)
        ]
        for process in processes:
            stack.callback(process.terminate)
        peak = peak_gpu = 0
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            peak, peak_gpu = (
                max(peak, tree_bytes()),
                max(peak_gpu, gpu_bytes(trial.device) - idle_gpu),
            )
            time.sleep(SECONDS_BETWEEN_SAMPLES)
    if any(codes):
        raise RuntimeError(f"{contender} failed on {trial.case}:\n{log.read_text()[-3000:]}")
    print(f"{trial.case}: {contender} took {time.time() - started:.0f} s", file=sys.stderr)
    report = json.loads((trial.folder / "0.json").read_text())
    ends = report["round_ends"]
    seconds = float(np.median(np.diff(ends))), ends[0] - started
    peak_gpu = max(peak_gpu, report["gpu_bytes"] - idle_gpu)  # a short run can fall between samples
    return Measurement(*seconds, peak, peak_gpu, report["loss"], report["path"])


def tree_bytes() -> int:
    """Add up the memory of all descendants, counting shared pages once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
