"""Chooses the device and the number of workers."""

import math
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedrobust._util.errors import require_choice, require_count
from fedrobust._util.terminal import notices
from fedrobust.errors import InputError
from fedrobust.runtime.gpus import local_gpus
from fedrobust.settings import DEVICES, Settings

# Below these, Ray costs more than it saves: seconds to start, and milliseconds a round.
MIN_EXAMPLES_FOR_RAY = 200_000
MIN_EXAMPLES_A_ROUND_FOR_RAY = 2_500
SMALLEST_ROUND_FOR_RAY = 200_000_000  # examples times parameters
# A few examples are enough if each takes the parameters through many positions.
HEAVY_ROUND, HEAVY_JOB = 1e9, 2e11  # examples times parameters times positions
PIXELS_PER_POSITION = 16
MIN_EXAMPLES_FOR_WHOLE_RUNS = 1_000_000
USERS_PER_WORKER = 3
# A card idles while a run's server works, so a long sweep of a small model shares it.
RUNS_PER_GPU = 3
MIN_EXAMPLES_TO_SHARE_A_GPU = 100_000_000
MAX_PARAMETERS_TO_SHARE_A_GPU = 2_000_000
MAX_DATA_BYTES_TO_SHARE_A_GPU = 512 << 20
MAX_DEFAULT_WORKERS = 32
MAX_WORKERS_PER_CORE = 4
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
        if not self.workers:
            return f"{self.device}, in-process"
        text = f"{self.device}, {_counted(self.workers, 'Ray worker')}{self.where}"
        return f"{text}, a run each" if self.whole_runs else text


class JobSize(NamedTuple):
    """How much work there is. Examples count once for each pass over them.

    `positions` is about how often an example uses each parameter, or 0 where that is not known.
    """

    users_per_round: int
    examples_per_round: float
    examples_in_all: float
    parameters: int
    runs: int = 1
    data_bytes: int = 0
    positions: int = 0

    @classmethod
    def of(cls, sizes: NDArray[np.int64], module: nn.Module, runs: Sequence[Settings]) -> "JobSize":
        cohorts = [run.users_per_round or len(sizes) // 2 for run in runs]
        passes = [users * run.local_epochs for users, run in zip(cohorts, runs, strict=True)]
        in_all = sum(run.rounds * users for run, users in zip(runs, passes, strict=True))
        return cls(
            users_per_round=max(cohorts),
            examples_per_round=max(passes) * sizes.mean(),
            examples_in_all=in_all * sizes.mean() + len(runs) * sizes.sum(),
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            runs=len(runs),
        )

    def on(self, features: NDArray[Any], module: nn.Module, tokens: bool) -> "JobSize":
        """Add what the examples tell. The fused kernels, which take no norms, have threads."""
        norms = nn.modules.batchnorm._BatchNorm | nn.GroupNorm | nn.LayerNorm
        positions = features[0].size if tokens else 0
        if features.ndim == 4 and any(isinstance(part, norms) for part in module.modules()):
            positions = math.prod(features.shape[2:]) // PIXELS_PER_POSITION
        return self._replace(data_bytes=features.nbytes, positions=positions)

    @property
    def is_heavy(self) -> bool:
        cost = self.parameters * self.positions
        return (
            cost * self.examples_per_round >= HEAVY_ROUND
            and cost * self.examples_in_all >= HEAVY_JOB
        )

    @property
    def can_share_a_gpu(self) -> bool:
        return (
            self.examples_in_all >= MIN_EXAMPLES_TO_SHARE_A_GPU
            and self.parameters <= MAX_PARAMETERS_TO_SHARE_A_GPU
            and self.data_bytes <= MAX_DATA_BYTES_TO_SHARE_A_GPU
        )


class Resources(NamedTuple):
    """`machines` counts the nodes of the current Ray session, and is 0 without one."""

    cores: int
    gpus: int
    machines: int


def resources(device: str = "auto") -> Resources:
    """Count what there is. For the device `"cpu"`, CUDA is left alone."""
    if not ray_is_connected():
        return Resources(usable_cores(), 0 if device == "cpu" else local_gpus().usable, 0)
    ray = sys.modules["ray"]
    totals = ray.cluster_resources()
    machines = sum(node["Alive"] for node in ray.nodes())
    gpus = int(totals.get("GPU", 0))
    # Ray counts cards without trying them. Only this machine's can be tried from here.
    if gpus and machines == 1 and device != "cpu" and local_gpus().problem:
        gpus = min(gpus, local_gpus().usable)
    return Resources(int(totals.get("CPU", 0)), gpus, machines)


def ray_is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def usable_cores() -> int:
    """Count the cores that this process may run on, within a container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def cluster_address(given: str | None) -> str | None:
    """Under `ray job submit`, use the job's cluster unless the script has joined it already."""
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    return given or ("auto" if in_job and not ray_is_connected() else None)


def require_device(device: str, ray_address: str | None) -> None:
    """Refuse a GPU that is not there, before any data is loaded. A cluster's may be elsewhere."""
    if device == "cuda" and not (cluster_address(ray_address) or ray_is_connected()):
        resolve_device(device)


def resolve_device(device: str) -> str:
    """Choose the device for work on this machine."""
    require_choice("device", device, DEVICES)
    if device == "cpu":
        return device
    usable, problem = local_gpus()
    if usable:
        return "cuda"
    if problem:
        problem += "; check that the driver and this build of PyTorch suit the card"
    if device == "cuda":
        raise InputError(f"device cuda was asked for, but {problem or 'PyTorch finds no GPU'}")
    if problem:
        _say_once(f"Using the CPU: {problem}")
    return "cpu"


def place(device: str, workers: int | None, job: JobSize, on_cluster: bool = False) -> Placement:
    """Fill in what was left open: Ray for a large job or on a cluster, else this process."""
    cores, gpus, machines = resources(device)
    if on_cluster and workers is None:
        cores, free_gpus = free_resources(cores, gpus, SECONDS_TO_LET_GO)
        gpus = min(gpus, free_gpus)
    on_gpu = gpus and device != "cpu"
    # With fewer users each, workers would mostly wait for the largest.
    per_round = min(cores, max(2, job.users_per_round // USERS_PER_WORKER), MAX_DEFAULT_WORKERS)
    if workers is None:
        if on_gpu:
            # For one run on one GPU, Ray would add milliseconds a round and no parallelism.
            sharing = min(RUNS_PER_GPU * gpus, cores) if job.can_share_a_gpu else 0
            workers = min(max(gpus, sharing), job.runs)
            worthwhile = workers > 1 or (machines > 1 and not local_gpus().usable)
        elif job.runs >= per_round:
            workers = min(cores, job.runs)
            worthwhile = workers > 1 and job.examples_in_all >= MIN_EXAMPLES_FOR_WHOLE_RUNS
        else:
            workers = min(per_round, job.users_per_round)
            worthwhile = (
                workers > 1
                and job.examples_in_all >= MIN_EXAMPLES_FOR_RAY
                and job.examples_per_round >= MIN_EXAMPLES_A_ROUND_FOR_RAY
                and job.examples_per_round * job.parameters >= SMALLEST_ROUND_FOR_RAY
            )
        worthwhile = worthwhile or (not on_gpu and workers > 1 and job.is_heavy)
        workers = max(1, workers) if worthwhile or on_cluster else 0
    elif on_cluster and workers == 0:
        raise InputError("0 workers means in-process, which leaves the Ray cluster unused")
    placement = place_actors(device, workers)
    return replace(placement, whole_runs=job.runs > 1 and 0 < placement.workers <= job.runs)


def place_actors(device: str, workers: int) -> Placement:
    """Check a number of workers against the machine, or the Ray session if there is one."""
    require_count("workers", workers, least=0)
    cores, gpus, machines = resources(device)
    if not (workers and machines):
        if workers > MAX_WORKERS_PER_CORE * cores:
            raise InputError(
                f"{workers} workers are too many for {cores} cores; "
                f"the limit is {MAX_WORKERS_PER_CORE} a core"
            )
        return Placement(resolve_device(device), int(workers))
    require_choice("device", device, DEVICES)
    where = f" on {_counted(machines, 'node')} with {cores} CPUs and {gpus} GPUs"
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    placement = Placement(device, int(workers), where=where)
    # Each worker needs a CPU, on a node that has its device.
    nodes = (node["Resources"] for node in sys.modules["ray"].nodes() if node["Alive"])
    room = sum(int(it.get("CPU", 0)) for it in nodes if device == "cpu" or it.get("GPU"))
    if workers > room:
        raise InputError(f"cannot place {placement}: there is room for {room}")
    return placement


def free_resources(cpus: int, gpus: int, seconds: float) -> tuple[int, int]:
    """Count Ray's free CPUs and GPUs, waiting for this many: a job that ends is slow to let go."""
    deadline = time.monotonic() + seconds
    while True:
        free = sys.modules["ray"].available_resources()
        free_cpus, free_gpus = int(free.get("CPU", 0)), int(free.get("GPU", 0))
        if (free_cpus >= cpus and free_gpus >= gpus) or time.monotonic() > deadline:
            return free_cpus, free_gpus
        time.sleep(0.1)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


@cache
def _say_once(notice: str) -> None:
    notices.print(notice, style="yellow")
