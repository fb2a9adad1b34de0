"""Workers as Ray actors."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

from fedrobust.errors import FedrobustError, InputError
from fedrobust.runtime.local_cluster import local_cluster
from fedrobust.runtime.placement import Placement
from fedrobust.runtime.workers import HandlerFactory

SECONDS_TO_START = 300


class _Actor:
    def __init__(self, factory: HandlerFactory, rank: int, shared: Any, home: str | None) -> None:
        if home:
            os.environ["HOME"] = home  # compiled kernels are cached under the real one
        torch.set_num_threads(1)
        self._handler = factory(rank, shared)

    def handle(self, request: Any) -> Any:
        return self._handler(request)


class RayWorkers:
    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors

    def __len__(self) -> int:
        return len(self._actors)

    def submit(self, rank: int, request: Any) -> Callable[[], Any]:
        return partial(_wait, rank, self._actors[rank].handle.remote(request))


def _wait(rank: int, answer: Any) -> Any:
    try:
        return ray.get(answer)
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise FedrobustError(f"worker {rank} died: {error}") from error


def gpu_share(workers: int, gpus: int) -> float:
    """Return the fraction of a GPU that spreads the workers evenly, in Ray's four decimals."""
    return 10_000 // math.ceil(workers / gpus) / 10_000


@contextmanager
def ray_workers(placement: Placement, factory: HandlerFactory, shared: Any) -> Iterator[RayWorkers]:
    """Start the actors in the caller's Ray session, or else in a private one."""
    count, on_gpu = placement.workers, placement.device == "cuda"
    with ExitStack() as stack:
        home = None
        if not ray.is_initialized():
            home = str(Path.home())
            stack.enter_context(local_cluster(count, torch.cuda.device_count() if on_gpu else 0))
        resources = ray.cluster_resources()
        cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        if cpus < count or (on_gpu and not gpus):
            raise InputError(
                f"cannot place {placement} in a Ray session with {cpus} CPUs and {gpus} GPUs"
            )
        share = gpu_share(count, gpus) if on_gpu else 0
        actor_class = ray.remote(num_cpus=1, num_gpus=share)(_Actor)
        # Stored once; the workers on a machine map the same memory.
        stored = ray.put(shared)
        actors: list[Any] = [
            actor_class.remote(factory, rank, stored, home) for rank in range(count)
        ]
        for actor in actors:
            stack.callback(ray.kill, actor)
        ready = [actor.__ray_ready__.remote() for actor in actors]
        if ray.wait(ready, num_returns=count, timeout=SECONDS_TO_START)[1]:
            raise FedrobustError(
                f"Ray did not start {count} workers in {SECONDS_TO_START} s; "
                "is other work holding its CPUs or GPUs?"
            )
        yield RayWorkers(actors)
