"""Workers as Ray actors. One that dies is replaced, and its request goes to another."""

import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from fedrobust._util.errors import first_line
from fedrobust._util.terminal import notices
from fedrobust.errors import FedrobustError, InputError
from fedrobust.runtime.cluster import local_code_by_value
from fedrobust.runtime.gpus import local_gpus
from fedrobust.runtime.local_cluster import home_variables, local_cluster
from fedrobust.runtime.placement import Placement, free_resources, resolve_device
from fedrobust.runtime.sharing import shared_on_this_machine
from fedrobust.runtime.workers import HandlerFactory, WorkersKilledError

SECONDS_TO_START = 300
SECONDS_TO_FREE_RESOURCES = 5
MAX_DEATHS = 3


class _Actor:
    def __init__(self, factory: HandlerFactory, shared: Any, home: str | None, device: str) -> None:
        if home:  # compiled kernels are cached under the real one
            os.environ.update(home_variables(home))
        resolve_device(device)  # the driver cannot try another machine's card
        torch.set_num_threads(1)
        self._handler = factory(shared)

    def handle(self, request: Any) -> Any:
        return self._handler(request)


class RayWorkers:
    def __init__(self, start_actor: Callable[[], Any], count: int) -> None:
        self._start_actor, self._count = start_actor, count
        self._idle: deque[Any] = deque()
        self._starting: dict[Any, Any] = {}
        self._busy: dict[Any, tuple[Any, Any]] = {}
        self._failed_starts = 0

    def __len__(self) -> int:
        return self._count

    def start(self) -> None:
        for _ in range(self._count):
            self._add_actor()
        while self._starting:
            self._admit(self._next_event())

    def stop(self) -> None:
        busy = [actor for actor, _ in self._busy.values()]
        for actor in (*self._idle, *self._starting.values(), *busy):
            ray.kill(actor)

    def work_through(self, queue: deque[Any]) -> Iterator[tuple[Any, Any]]:
        deaths: Counter[int] = Counter()
        while queue or self._busy:
            while queue and self._idle:
                actor, request = self._idle.popleft(), queue.popleft()
                self._busy[actor.handle.remote(request)] = actor, request
            event = self._next_event()
            if event in self._starting:
                self._admit(event)
                continue
            actor, request = self._busy.pop(event)
            try:
                answer = ray.get(event)
            except (RayActorError, ObjectLostError, OutOfMemoryError) as error:
                notices.print("A worker died; replacing it and redoing its work", style="yellow")
                ray.kill(actor)
                self._add_actor()
                deaths[id(request)] += 1
                # Losing a node takes all its workers, each of which may be tried in turn.
                if deaths[id(request)] < self._count + MAX_DEATHS - 1:
                    queue.appendleft(request)
                    continue
                answer = WorkersKilledError(
                    f"{deaths[id(request)]} workers in a row died on the same work; "
                    f"it may need more memory, or crash in native code. Ray says: {error}"
                )
            else:
                self._idle.append(actor)
            deaths.pop(id(request), None)
            yield request, answer

    def _add_actor(self) -> None:
        actor = self._start_actor()
        self._starting[actor.__ray_ready__.remote()] = actor

    def _admit(self, event: Any) -> None:
        actor = self._starting.pop(event)
        try:
            ray.get(event)
        except RayError as error:
            self._failed_starts += 1
            raised = isinstance(getattr(error, "cause", None), RayTaskError)
            if raised or self._failed_starts >= MAX_DEATHS * self._count:
                raise FedrobustError(f"a worker could not start: {error}") from None
            self._add_actor()
        else:
            self._failed_starts = 0
            self._idle.append(actor)

    def _next_event(self) -> Any:
        timeout = None if self._busy else SECONDS_TO_START
        done, _ = ray.wait([*self._starting, *self._busy], timeout=timeout)
        if not done:
            raise FedrobustError(
                f"Ray started no worker in {SECONDS_TO_START} s; has the cluster lost its nodes?"
            )
        return done[0]


def gpu_share(workers: int, gpus: int) -> float:
    """Return the fraction of a GPU that spreads the workers evenly, in Ray's four decimals."""
    return 10_000 // math.ceil(workers / gpus) / 10_000


@contextmanager
def ray_workers(placement: Placement, factory: HandlerFactory, shared: Any) -> Iterator[RayWorkers]:
    """Start the actors in the current Ray session, or else in a private one."""
    count, on_gpu = placement.workers, placement.device == "cuda"
    with ExitStack() as stack:
        home = None
        if ray.is_initialized():
            stack.enter_context(local_code_by_value())
        else:
            home = str(Path.home())
            shared = stack.enter_context(shared_on_this_machine(shared))
            stack.enter_context(local_cluster(count, local_gpus().usable if on_gpu else 0))
        gpus = _free_gpus(placement)
        options: Any = {"num_gpus": gpu_share(count, gpus) if on_gpu else 0}
        actor_class: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD", **options)(_Actor)
        try:
            # Stored once. Ray sends them to each node once, where the workers map the same memory.
            stored = ray.put(factory), ray.put(shared)
        except TypeError as error:
            raise InputError(
                f"the model, loss or app cannot be sent to Ray workers ({first_line(error)}); "
                "run in-process, with workers=0"
            ) from error
        workers = RayWorkers(lambda: actor_class.remote(*stored, home, placement.device), count)
        stack.callback(workers.stop)
        workers.start()
        yield workers


def _free_gpus(placement: Placement) -> int:
    """Refuse what Ray would leave pending for ever."""
    wanted_gpus = 1 if placement.device == "cuda" else 0
    cpus, gpus = free_resources(placement.workers, wanted_gpus, SECONDS_TO_FREE_RESOURCES)
    if cpus < placement.workers or gpus < wanted_gpus:
        raise InputError(f"cannot place {placement}: only {cpus} CPUs and {gpus} GPUs are free")
    return gpus
