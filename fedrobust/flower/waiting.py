"""Simulated nodes are all there from the start, so a server that waits for more is stopped."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from flwr.server import SimpleClientManager
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from fedrobust.errors import InputError

MAX_IDLE_POLLS = 3
MAX_IDLE_SECONDS = 4
SHORTEST_SLEEP = 0.005


def require_nodes(wanted: int, nodes: int) -> None:
    if wanted > nodes:
        raise InputError(
            f"the strategy is waiting for more nodes than the {nodes} there are: it wants "
            f"{wanted}; lower its minimum numbers of nodes or clients, or simulate more"
        )


class PollWatcher:
    """Watches the requests for the list of nodes that a server makes between two messages."""

    def __init__(self) -> None:
        # Flower's older server also polls in the background, which means nothing.
        self._thread = threading.get_ident()
        self.reset()

    def reset(self) -> None:
        self._last: tuple[float, float] | None = None
        self._sleeps: list[float] = []

    def check(self, caller: FrameType, nodes: int) -> None:
        if caller.f_code is sample_nodes.__code__:
            # All of Flower's strategies wait in here, however they are wrapped or subclassed.
            require_nodes(caller.f_locals["min_available_nodes"], nodes)
        elif threading.get_ident() == self._thread:
            self._check_own_loop(nodes)

    def _check_own_loop(self, nodes: int) -> None:
        """A user's loop does not say what it wants, but it only sleeps and asks again."""
        now, worked = time.monotonic(), time.process_time()
        if self._last:
            elapsed, busy = now - self._last[0], worked - self._last[1]
            if elapsed > SHORTEST_SLEEP and busy < elapsed / 10:
                self._sleeps.append(elapsed)
        self._last = now, worked
        if len(self._sleeps) > MAX_IDLE_POLLS and sum(self._sleeps) > MAX_IDLE_SECONDS:
            raise InputError(
                f"the server is waiting for more nodes than the {nodes} there are; "
                "ask for fewer, or simulate more"
            )


@contextmanager
def impatient_client_managers(nodes: int) -> Iterator[None]:
    """Make a `server_fn` app fail where it would wait for a day, or skip every round.

    The app builds its own client manager and the Grid never sees it, so the class is changed.
    """
    wait_for, sample = SimpleClientManager.wait_for, SimpleClientManager.sample

    def checked_wait_for(self: Any, num_clients: int, timeout: int | None = None) -> bool:
        if timeout is not None:  # the app is ready to go on without them
            return wait_for(self, num_clients, timeout)
        require_nodes(num_clients, nodes)
        return wait_for(self, num_clients)

    def checked_sample(self: Any, num_clients: int, *args: Any, **options: Any) -> Any:
        require_nodes(num_clients, nodes)
        return sample(self, num_clients, *args, **options)

    manager: Any = SimpleClientManager
    manager.wait_for, manager.sample = checked_wait_for, checked_sample
    try:
        yield
    finally:
        manager.wait_for, manager.sample = wait_for, sample
