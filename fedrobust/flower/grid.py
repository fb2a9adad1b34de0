"""Flower Grids whose nodes are simulated. Flower's private names stay here and in waiting.py."""

import itertools
import sys
import threading
import traceback
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedrobust.flower.waiting import PollWatcher
from fedrobust.runtime.workers import Handler, Workers, answer_all

RUN_ID = 1
FIRST_NODE_ID = SUPERLINK_NODE_ID + 1


def serve(app: ClientApp) -> Handler:
    """Return the handler with which a worker acts as whichever node a message is for."""
    return lambda message: answer(app, message, node_context(message.metadata.dst_node_id))


def node_context(node: int) -> Context:
    return Context(RUN_ID, node, {"partition-id": node - FIRST_NODE_ID}, RecordDict(), {})


def server_context() -> Context:
    return Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), {})


def answer(app: ClientApp, message: Message, context: Context) -> Message:
    try:
        return app(message, context)
    except Exception:
        return refusal(message, traceback.format_exc().rstrip())


def refusal(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


class SimulatedGrid(Grid):
    """Answers messages as soon as they are pushed, and replies in the order of the requests."""

    def __init__(self, nodes: int) -> None:
        self.connected: Iterable[int] = range(nodes)
        self._replies: dict[str, Message] = {}
        self._message_ids = map(str, itertools.count())
        self._run = Run.create_empty(RUN_ID)
        self._polls = PollWatcher()
        # Flower's older server sends each message from a thread of its own.
        self._delivering = threading.Lock()
        # Flower refuses to build a message until the process has an identity. A real one stays.
        try:
            _ = TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id
        except RuntimeError:
            TaskIdentity.run_id, TaskIdentity.node_id = RUN_ID, SUPERLINK_NODE_ID
            TaskIdentity.task_id = RUN_ID

    @abstractmethod
    def deliver(self, messages: list[Message]) -> Iterable[Message]:
        """Return one reply to each message, in order."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        ids = [FIRST_NODE_ID + int(node) for node in self.connected]
        self._polls.check(sys._getframe(1), len(ids))
        return ids

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        sent = list(messages)
        with self._delivering:
            self._polls.reset()
            ids = [next(self._message_ids) for _ in sent]
            for message, message_id in zip(sent, ids, strict=True):
                vars(message.metadata)["_message_id"] = message_id  # it has no setter
            self._replies.update(zip(ids, self.deliver(sent) if sent else [], strict=True))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


class WorkerGrid(SimulatedGrid):
    """Nodes that any worker can stand in for, so that losing a worker changes no sum."""

    def __init__(self, workers: Workers, nodes: int) -> None:
        super().__init__(nodes)
        self._workers = workers

    def deliver(self, messages: list[Message]) -> list[Message]:
        return answer_all(self._workers, messages)
