"""Joins a cluster and starts workers. Ray is slow to import, so that waits until it is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedrobust.runtime.placement import JobSize, Placement, cluster_address, place
from fedrobust.runtime.workers import HandlerFactory, InProcessWorker, Workers


@contextmanager
def placed(
    device: str, workers: int | None, size: JobSize, ray_address: str | None
) -> Iterator[Placement]:
    """Decide where a job runs, having joined the cluster if there is one."""
    address = cluster_address(ray_address)
    if not address:
        yield place(device, workers, size)
        return
    from fedrobust.runtime.cluster import joined_cluster

    with joined_cluster(address):
        yield place(device, workers, size, on_cluster=True)


@contextmanager
def start_workers(placement: Placement, factory: HandlerFactory, shared: Any) -> Iterator[Workers]:
    if placement.workers:
        from fedrobust.runtime.actors import ray_workers

        with ray_workers(placement, factory, shared) as workers:
            yield workers
    else:
        yield InProcessWorker(factory(shared))
