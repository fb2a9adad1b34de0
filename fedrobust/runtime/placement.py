"""Chooses the device and the number of workers."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fedrobust.errors import InputError, require_choice, require_count
from fedrobust.settings import DEVICES

# Below these, Ray costs more than it saves: seconds to start, and milliseconds a round.
FEWEST_EXAMPLES_FOR_RAY = 200_000
SMALLEST_ROUND_FOR_RAY = 200_000_000  # examples times parameters
USERS_PER_WORKER = 3
MOST_DEFAULT_WORKERS = 32
MOST_WORKERS_PER_CORE = 4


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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resolve_device(device: str) -> str:
    require_choice("device", device, DEVICES)
    if device == "cpu":
        return device
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device cuda was asked for, but PyTorch finds no GPU")
    return "cuda" if torch.cuda.is_available() else "cpu"


def place(device: str, workers: int | None, job: Job) -> Placement:
    """Fill in what was left open with the fastest choice."""
    device, cores = resolve_device(device), usable_cores()
    if workers is None:
        small = (
            job.examples_in_all < FEWEST_EXAMPLES_FOR_RAY
            or job.examples_per_round * job.parameters < SMALLEST_ROUND_FOR_RAY
        )
        # One GPU is fastest in-process: a Ray round trip takes as long as a round's training.
        if device == "cuda" or small or min(cores, job.users_per_round) < 2:
            return Placement(device, 0)
        workers = min(cores, max(2, job.users_per_round // USERS_PER_WORKER), MOST_DEFAULT_WORKERS)
    require_count("workers", workers, least=0)
    if workers > MOST_WORKERS_PER_CORE * cores:
        raise InputError(
            f"{workers} workers are too many for {cores} cores; "
            f"the limit is {MOST_WORKERS_PER_CORE} a core"
        )
    return Placement(device, workers)
