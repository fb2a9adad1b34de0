"""Chooses the device and the number of workers."""

import math
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fedrobust.errors import InputError, require_choice, require_count
from fedrobust.settings import DEVICES

# Below these, Ray costs more than it saves: seconds to start, and milliseconds a round.
FEWEST_EXAMPLES_FOR_RAY = 200_000
FEWEST_EXAMPLES_A_ROUND_FOR_RAY = 2_500
SMALLEST_ROUND_FOR_RAY = 200_000_000  # examples times parameters
USERS_PER_WORKER = 3
MOST_DEFAULT_WORKERS = 32
MOST_WORKERS_PER_CORE = 4
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Placement:
    """`workers` is the number of Ray actors, or 0 for this process."""

    device: str
    workers: int

    def __str__(self) -> str:
        actors = f"{self.workers} Ray worker{'s' * (self.workers > 1)}"
        return f"{self.device}, {actors if self.workers else 'in-process'}"


class Job(NamedTuple):
    """How much work there is. Examples count once for each pass over them."""

    users_per_round: int
    examples_per_round: float
    examples_in_all: float
    parameters: int


def usable_cores() -> int:
    """Count the cores that this process may run on, within a container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def resolve_device(device: str) -> str:
    require_choice("device", device, DEVICES)
    if device == "cpu":
        return device
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device cuda was asked for, but PyTorch finds no GPU")
    return "cuda" if torch.cuda.is_available() else "cpu"


def place(device: str, workers: int | None, job: Job) -> Placement:
    """Fill in what was left open: Ray for a large job on several cores, else this process."""
    device, cores = resolve_device(device), usable_cores()
    if workers is None:
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            cores = min(cores, int(ray.cluster_resources().get("CPU", 0)))
        small = (
            job.examples_in_all < FEWEST_EXAMPLES_FOR_RAY
            or job.examples_per_round < FEWEST_EXAMPLES_A_ROUND_FOR_RAY
            or job.examples_per_round * job.parameters < SMALLEST_ROUND_FOR_RAY
        )
        # On one GPU, Ray would add milliseconds a round and no parallelism.
        if device == "cuda" or small or min(cores, job.users_per_round) < 2:
            return Placement(device, 0)
        workers = min(cores, max(2, job.users_per_round // USERS_PER_WORKER), MOST_DEFAULT_WORKERS)
    require_count("workers", workers, least=0)
    if workers > MOST_WORKERS_PER_CORE * cores:
        raise InputError(
            f"{workers} workers are too many for {cores} cores; "
            f"the limit is {MOST_WORKERS_PER_CORE} a core"
        )
    return Placement(device, int(workers))
