"""Starts a trial's processes, and measures them from outside."""

import json
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import numpy as np
import psutil

from benchmarks.simulators import command
from benchmarks.trial import Trial, gpu_bytes
from fedrobust.runtime.local_cluster import QUIET_ENVIRONMENT, offline_home
from fedrobust.runtime.placement import usable_cores

# Reading a process's proportional memory is slow, and would disturb the timing if done often.
SECONDS_BETWEEN_SAMPLES = 1.0


class Measurement(NamedTuple):
    """The median leaves out the rounds that warm up. What the command does not tell is NaN.

    Attributes:
        seconds_in_all: From the start of the process to its trained model, or the command's exit.
        growth_bytes: How far the first process grew past its size after importing the simulator.
        run_seconds: All of `simulate`.
    """

    seconds_per_round: float
    seconds_to_first_round: float
    seconds_in_all: float
    peak_bytes: int
    growth_bytes: float
    peak_gpu_bytes: int
    loss: float
    path: str
    run_seconds: float | None


def measure(trial: Trial, time_limit: float = math.inf) -> Measurement:
    return measure_together([trial], time_limit)[0]


def measure_together(trials: Sequence[Trial], time_limit: float) -> list[Measurement]:
    """Only Flower takes several, each with a folder of its own. They share the peaks of memory."""
    contender, device, log = trials[0].contender, trials[0].device, trials[0].folder / "log"
    description = json.dumps([asdict(trial) for trial in trials], default=str)
    copies = (contender.processes or 1) if contender.simulator == "pfl" else 1
    # `Work.save` has fetched any pretrained model, and Flower must find it from another home.
    environment = {"XDG_CACHE_HOME": str(Path.home() / ".cache"), **os.environ}
    environment |= {"HF_HUB_OFFLINE": "1", "PFL_PYTORCH_DEVICE": device}
    if device == "cpu":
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
        if contender.simulator == "command":
            out = Path(stack.enter_context(TemporaryDirectory(dir=trials[0].folder)))
            starts = [["-m", "fedrobust", *command.arguments(trials[0], out)]]
        else:
            starts = [["-m", "benchmarks.trial", description, f"{it}.json"] for it in range(copies)]
        output = stack.enter_context(log.open("w"))
        idle_gpu, started = gpu_bytes(device), time.time()
        processes = [
            stack.enter_context(
                running(start, output, environment | {"PFL_WORKER_RANK": str(rank)})
            )
            for rank, start in enumerate(starts)
        ]
        peak = peak_gpu = 0
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.time() - started > time_limit:
                raise TimeoutError(f"{contender} was stopped after {time_limit:.0f} s")
            peak = max(peak, tree_bytes())
            peak_gpu = max(peak_gpu, gpu_bytes(device) - idle_gpu)
            with suppress(subprocess.TimeoutExpired):
                processes[codes.index(None)].wait(SECONDS_BETWEEN_SAMPLES)
        exited, cases = time.time(), "; ".join(str(trial.case) for trial in trials)
        if any(codes):
            raise RuntimeError(f"{contender} failed on {cases}:\n{log.read_text()[-3000:]}")
        if contender.simulator == "command":
            reports = [command.report(trials[0], out) | {"finished": exited}]
        else:
            reports = [json.loads((trial.folder / "0.json").read_text()) for trial in trials]
    print(f"{cases}: {contender} took {exited - started:.0f} s", file=sys.stderr)
    return [
        _measurement(trial, report, started, peak, peak_gpu, idle_gpu)
        for trial, report in zip(trials, reports, strict=True)
    ]


def _measurement(
    trial: Trial, report: dict[str, Any], started: float, peak: int, peak_gpu: int, idle_gpu: int
) -> Measurement:
    return Measurement(
        seconds_per_round=float(np.median(report["round_seconds"][trial.case.warm_up_rounds :])),
        seconds_to_first_round=report.get("first_round_end", math.nan) - started,
        seconds_in_all=report["finished"] - started,
        peak_bytes=peak,
        growth_bytes=report.get("growth_bytes", math.nan),
        # A short run can fall between samples.
        peak_gpu_bytes=max(peak_gpu, report.get("gpu_bytes", 0) - idle_gpu),
        loss=report["loss"],
        path=report["path"],
        run_seconds=report.get("run_seconds"),
    )


@contextmanager
def running(
    arguments: Sequence[str | Path], output: IO[str], environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start Python. If it is left running, end it and its workers, which would hold the card."""
    root = Path(__file__).parents[1]
    with subprocess.Popen(
        [sys.executable, *arguments], env=environment, cwd=root, stdout=output, stderr=output
    ) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                parent = psutil.Process(child.pid)
                for process in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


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
