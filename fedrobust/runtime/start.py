"""Starts the workers that a placement asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedrobust.runtime.placement import Placement
from fedrobust.runtime.workers import HandlerFactory, InProcessWorker, Workers


@contextmanager
def start_workers(placement: Placement, factory: HandlerFactory, shared: Any) -> Iterator[Workers]:
    if placement.workers:
        from fedrobust.runtime.actors import ray_workers

        with ray_workers(placement, factory, shared) as workers:
            yield workers
    else:
        yield InProcessWorker(factory(shared))
