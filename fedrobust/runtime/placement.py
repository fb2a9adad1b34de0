"""Chooses the device and the number of workers."""

import math
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from fedrobust.errors import InputError, require_choice, require_count
from fedrobust.settings import DEVICES

# Below these, Ray costs more than it saves: seconds to start, and milliseconds a round.
FEWEST_EXAMPLES_FOR_RAY = 200_000
FEWEST_EXAMPLES_A_ROUND_FOR_RAY = 2_500
SMALLEST_ROUND_FOR_RAY = 200_000_000  # examples times parameters
FEWEST_EXAMPLES_FOR_WHOLE_RUNS = 1_000_000
USERS_PER_WORKER = 3
MOST_DEFAULT_WORKERS = 32
MOST_WORKERS_PER_CORE = 4
SECONDS_TO_LET_GO = 3
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Placement:
    """`workers` is the number of Ray actors, or 0 for this process.

    They either share each round, or with `whole_runs` each carry out runs of their own.
    """

    device: str
    workers: int
    whole_runs: bool = False
    where: str = ""

    @property
    def shards(self) -> int:
        """The number of parts into which a new run cuts each cohort."""
        return 1 if self.whole_runs else max(1, self.workers)

    def __str__(self) -> str:
        actors = f"{self.workers} Ray worker{'s' * (self.workers > 1)}{self.where}"
        actors += ", a run each" * self.whole_runs
        return f"{self.device}, {actors if self.workers else 'in-process'}"


class Job(NamedTuple):
    """How much work there is. Examples count once for each pass over them."""

    users_per_round: int
    examples_per_round: float
    examples_in_all: float
    parameters: int
    runs: int = 1


class Resources(NamedTuple):
    """`machines` counts the nodes of the current Ray session, and is 0 without one."""

    cores: int
    gpus: int
    machines: int


def resources() -> Resources:
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return Resources(usable_cores(), torch.cuda.device_count(), 0)
    totals = ray.cluster_resources()
    machines = sum(node["Alive"] for node in ray.nodes())
    return Resources(int(totals.get("CPU", 0)), int(totals.get("GPU", 0)), machines)


def usable_cores() -> int:
    """Count the cores that this process may run on, within a container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def cluster_address(given: str | None) -> str | None:
    """Under `ray job submit`, use the job's cluster unless the script has joined it already."""
    joined = (ray := sys.modules.get("ray")) and ray.is_initialized()
    return given or ("auto" if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not joined else None)


def resolve_device(device: str) -> str:
    require_choice("device", device, DEVICES)
    if device == "cpu":
        return device
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device cuda was asked for, but PyTorch finds no GPU")
    return "cuda" if torch.cuda.is_available() else "cpu"


def place(device: str, workers: int | None, job: Job, on_cluster: bool = False) -> Placement:
    """Fill in what was left open: Ray for a large job or on a cluster, else this process."""
    cores, gpus, machines = resources()
    if on_cluster and workers is None:
        cores, gpus = _free_share(cores, gpus)
    on_gpu = gpus and device != "cpu"
    # With fewer users each, workers would mostly wait for the largest.
    per_round = min(cores, max(2, job.users_per_round // USERS_PER_WORKER), MOST_DEFAULT_WORKERS)
    if workers is None:
        if on_gpu:
            # On one GPU, Ray would add milliseconds a round and no parallelism.
            workers = min(gpus, job.runs)
            worthwhile = workers > 1 or (machines > 1 and not torch.cuda.is_available())
        elif job.runs >= per_round:
            workers = min(cores, job.runs)
            worthwhile = workers > 1 and job.examples_in_all >= FEWEST_EXAMPLES_FOR_WHOLE_RUNS
        else:
            workers = min(per_round, job.users_per_round)
            worthwhile = (
                workers > 1
                and job.examples_in_all >= FEWEST_EXAMPLES_FOR_RAY
                and job.examples_per_round >= FEWEST_EXAMPLES_A_ROUND_FOR_RAY
                and job.examples_per_round * job.parameters >= SMALLEST_ROUND_FOR_RAY
            )
        workers = max(1, workers) if worthwhile or on_cluster else 0
    elif on_cluster and workers == 0:
        raise InputError("0 workers means in-process, which leaves the Ray cluster unused")
    placement = place_actors(device, workers)
    return replace(placement, whole_runs=job.runs > 1 and 0 < placement.workers <= job.runs)


def place_actors(device: str, workers: int) -> Placement:
    """Check a number of workers against the machine, or the Ray session if there is one."""
    require_count("workers", workers, least=0)
    cores, gpus, machines = resources()
    if not (workers and machines):
        if workers > MOST_WORKERS_PER_CORE * cores:
            raise InputError(
                f"{workers} workers are too many for {cores} cores; "
                f"the limit is {MOST_WORKERS_PER_CORE} a core"
            )
        return Placement(resolve_device(device), int(workers))
    require_choice("device", device, DEVICES)
    where = f" on {machines} node{'s' * (machines > 1)} with {cores} CPUs and {gpus} GPUs"
    device = "cuda" if gpus and device == "auto" else device.replace("auto", "cpu")
    placement = Placement(device, int(workers), where=where)
    # Each worker needs a CPU, on a node that has its device.
    nodes = (node["Resources"] for node in sys.modules["ray"].nodes() if node["Alive"])
    room = sum(int(it.get("CPU", 0)) for it in nodes if device == "cpu" or it.get("GPU"))
    if workers > room:
        raise InputError(f"cannot place {placement}: there is room for {room}")
    return placement


def _free_share(cores: int, gpus: int) -> tuple[int, int]:
    """Count what others leave of a cluster, once a job that has just ended has let go."""
    deadline = time.monotonic() + SECONDS_TO_LET_GO
    while True:
        free = sys.modules["ray"].available_resources()
        found = int(free.get("CPU", 0)), int(free.get("GPU", 0))
        if found == (cores, gpus) or time.monotonic() > deadline:
            return found
        time.sleep(0.1)
