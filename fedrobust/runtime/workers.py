"""Long-lived workers that each turn requests into answers, one at a time. Any can take any."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from fedrobust.errors import FedrobustError

Handler = Callable[[Any], Any]
# Called in each worker with the shared data.
HandlerFactory = Callable[[Any], Handler]


class WorkersKilledError(FedrobustError):
    """The answer to a request that no worker survives."""


class Workers(Protocol):
    def __len__(self) -> int: ...

    def work_through(self, queue: deque[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each request with its answer, as they finish. The queue may grow meanwhile."""


class InProcessWorker:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __len__(self) -> int:
        return 1

    def work_through(self, queue: deque[Any]) -> Iterator[tuple[Any, Any]]:
        while queue:
            request = queue.popleft()
            yield request, self._handler(request)


def answer_all(workers: Workers, requests: Sequence[Any]) -> list[Any]:
    """Return the answers in the order of the requests."""
    answers = {id(request): answer for request, answer in workers.work_through(deque(requests))}
    for answer in answers.values():
        if isinstance(answer, WorkersKilledError):
            raise answer
    return [answers[id(request)] for request in requests]
