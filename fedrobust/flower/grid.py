"""A Flower Grid whose nodes are this package's workers. Flower's private names stay in here."""

import itertools
import traceback
from collections.abc import Callable, Iterable
from functools import partial

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedrobust.runtime.workers import Workers

RUN_ID = 1
FIRST_NODE_ID = SUPERLINK_NODE_ID + 1


def serve(app: ClientApp, rank: int) -> Callable[[Message], Message]:
    """Return the handler with which a worker acts as one node."""
    context = Context(RUN_ID, FIRST_NODE_ID + rank, {"partition-id": rank}, RecordDict(), {})
    return partial(_answer, app, context)


def _answer(app: ClientApp, context: Context, message: Message) -> Message:
    try:
        return app(message, context)
    except Exception:
        error = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, traceback.format_exc())
        return Message(error, reply_to=message)


class WorkerGrid(Grid):
    """One node per worker. Replies come back in the order of the requests, and are waited for."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._pending: dict[str, Callable[[], Message]] = {}
        self._message_ids = map(str, itertools.count())
        self._run = Run.create_empty(RUN_ID)
        # Flower refuses to build a message until the process has an identity.
        TaskIdentity.run_id, TaskIdentity.node_id = RUN_ID, SUPERLINK_NODE_ID
        TaskIdentity.task_id = RUN_ID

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
        return list(range(FIRST_NODE_ID, FIRST_NODE_ID + len(self._workers)))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            rank = self.get_node_ids().index(message.metadata.dst_node_id)
            ids.append(next(self._message_ids))
            vars(message.metadata)["_message_id"] = ids[-1]  # it has no setter
            self._pending[ids[-1]] = self._workers.submit(rank, message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._pending.pop(message_id)() for message_id in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))
