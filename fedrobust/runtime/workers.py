"""Long-lived workers that each turn requests into answers, one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from fedrobust.runtime.placement import Placement

Handler = Callable[[Any], Any]
# Called in each worker with its rank and the shared data.
HandlerFactory = Callable[[int, Any], Handler]


class Workers(Protocol):
    def __len__(self) -> int: ...

    def submit(self, rank: int, request: Any) -> Callable[[], Any]:
        """Start a request, and return a function that waits for its answer."""


class InProcessWorker:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __len__(self) -> int:
        return 1

    def submit(self, rank: int, request: Any) -> Callable[[], Any]:
        answer = self._handler(request)
        return lambda: answer


@contextmanager
def start_workers(placement: Placement, factory: HandlerFactory, shared: Any) -> Iterator[Workers]:
    if placement.workers:
        from fedrobust.runtime.actors import ray_workers

        with ray_workers(placement, factory, shared) as workers:
            yield workers
    else:
        yield InProcessWorker(factory(0, shared))
