"""Unmodified Flower apps on this package's workers: one node per user, repeatably."""

import copy
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedrobust._util.errors import require_count
from fedrobust._util.seeding import seeded_globals
from fedrobust.errors import FedrobustError, InputError
from fedrobust.flower.grid import (
    FIRST_NODE_ID,
    SimulatedGrid,
    answer,
    node_context,
    server_context,
)
from fedrobust.flower.waiting import impatient_client_managers
from fedrobust.runtime.placement import place_actors
from fedrobust.runtime.start import start_workers
from fedrobust.runtime.workers import Handler, Workers, answer_all

# More than one, so that a worker with small users takes over from one with large ones.
BATCHES_PER_WORKER = 2


class _Visit(NamedTuple):
    message: Message
    context: Context
    turn: int


@contextmanager
def flower_grid(
    client_app: ClientApp,
    nodes: int,
    *,
    seed: int = 0,
    workers: int = 0,
    run_config: Mapping[str, Any] | None = None,
) -> Iterator["_AppGrid"]:
    """Yield a Grid of `nodes` nodes that run `client_app`, for any strategy's `start`.

    Nodes get `partition-id` and `num-partitions`, as in Flower's simulation. The global generators
    are seeded inside the block and for each message, so the result is the same in this process
    (`workers=0`) as on any number of Ray actors.
    """
    if not isinstance(client_app, ClientApp):
        raise InputError(f"client_app must be a flwr.clientapp.ClientApp; got {client_app!r}")
    require_count("nodes", nodes)
    require_count("seed", seed, least=0)
    placement = place_actors("auto" if workers else "cpu", workers)
    with (
        start_workers(placement, partial(_host, client_app), seed) as pool,
        seeded_globals(seed),
        impatient_client_managers(nodes),
    ):
        yield _AppGrid(pool, nodes, dict(run_config or {}))


def run_flower_apps(
    server_app: ServerApp, client_app: ClientApp, nodes: int, **options: Any
) -> Context:
    """Run a ServerApp on a `flower_grid`, which takes the options. Return the server's context."""
    context = server_context()
    context.run_config.update(options.get("run_config") or {})
    with flower_grid(client_app, nodes, **options) as grid:
        server_app(grid, context)
    # A `server_fn` app catches its clients' errors, and would end as if it had trained.
    if grid.training_failure and not grid.has_trained:
        raise grid.training_failure
    return context


class _AppGrid(SimulatedGrid):
    def __init__(self, workers: Workers, nodes: int, run_config: dict[str, Any]) -> None:
        super().__init__(nodes)
        self._workers, self._nodes, self._run_config = workers, nodes, run_config
        # Kept here, so that a worker's death loses nothing.
        self._states: dict[int, RecordDict] = {}
        self._turns: Counter[int] = Counter()
        self.has_trained = False
        self.training_failure: FedrobustError | None = None

    def deliver(self, messages: list[Message]) -> list[Message]:
        replies: dict[int, Message] = {}
        waiting = deque(enumerate(messages))
        while waiting:
            # A node's second message must see the state that its first one left.
            wave: dict[int, tuple[int, Message]] = {}
            while waiting and waiting[0][1].metadata.dst_node_id not in wave:
                wave[waiting[0][1].metadata.dst_node_id] = waiting[0]
                waiting.popleft()
            replies.update(self._visit(list(wave.values())))
        kind = messages[0].metadata.message_type
        if all(reply.has_error() for reply in replies.values()):
            failure = FedrobustError(f"every node failed at {kind}:\n{replies[0].error.reason}")
            if kind == "train":
                self.training_failure = failure
            raise failure
        self.has_trained |= kind == "train"
        return [replies[index] for index in range(len(messages))]

    def _visit(self, wave: list[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        count = min(len(wave), BATCHES_PER_WORKER * len(self._workers))
        batches = [wave[first::count] for first in range(count)]
        visits = [[self._prepare(message) for _, message in batch] for batch in batches]
        for batch, answers in zip(batches, answer_all(self._workers, visits), strict=True):
            for (index, message), (reply, state) in zip(batch, answers, strict=True):
                if not reply.has_error():
                    self._states[message.metadata.dst_node_id] = state
                yield index, reply

    def _prepare(self, message: Message) -> _Visit:
        node = message.metadata.dst_node_id
        if not 0 <= node - FIRST_NODE_ID < self._nodes:
            raise InputError(f"a message is addressed to node {node}, which does not exist")
        context = node_context(node)
        context.node_config["num-partitions"] = self._nodes
        context.run_config.update(self._run_config)
        context.state = self._states.get(node, context.state)
        self._turns[node] += 1
        return _Visit(message, context, self._turns[node])


def _host(app: ClientApp, seed: int) -> Handler:
    def visit_each(visits: list[_Visit]) -> list[tuple[Message, RecordDict]]:
        answers = []
        for visit in visits:
            # Strategies share one record among all messages, and clients may empty theirs.
            message, context, turn = copy.deepcopy(visit)
            with seeded_globals(seed, context.node_id, turn):
                answers.append((copy.deepcopy(answer(app, message, context)), context.state))
        return answers

    return visit_each
