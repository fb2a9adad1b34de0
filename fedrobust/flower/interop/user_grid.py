"""A Grid with one node per user, for Flower's own strategies. Behind it, users train in batches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp.mod import adaptiveclipping_mod

from fedrobust._util.arrays import ModelState
from fedrobust._util.indices import Indices
from fedrobust.errors import InputError
from fedrobust.flower.grid import FIRST_NODE_ID, SimulatedGrid, node_context, refusal
from fedrobust.flower.participants import Participants
from fedrobust.flower.protocol import encode
from fedrobust.models.state import StateLayout

DROPPED, NOT_FINITE = "the user dropped out", "the user's loss or update is NaN or infinite"


class UserGrid(SimulatedGrid):
    """Node k is training user k, and answers as the client of Flower's PyTorch tutorial does.

    `train_loss` is the loss before training, which is what `QFedAvg` needs.
    """

    def __init__(self, participants: Participants, layout: StateLayout) -> None:
        super().__init__(len(participants.training.users))
        self._participants, self._layout = participants, layout
        self.round = 0

    def deliver(self, messages: list[Message]) -> list[Message]:
        # Strategies send all nodes the same records, so this is one batch unless they customise.
        batches: dict[tuple[Any, ...], list[Message]] = defaultdict(list)
        for message in messages:
            kind, arrays = message.metadata.message_type, message.content.array_records
            if kind not in ("train", "evaluate") or len(arrays) != 1:
                raise InputError(
                    "fedrobust's client answers train and evaluate messages with one ArrayRecord; "
                    f"the strategy sent {kind} with {len(arrays)}"
                )
            batches[kind, id(*arrays.values()), _config(message).get("proximal-mu")].append(message)
        replies: dict[int, Message] = {}
        for batch in batches.values():
            replies.update(zip(map(id, batch), self._answer(batch), strict=True))
        return [replies[id(message)] for message in messages]

    def _answer(self, batch: list[Message]) -> Iterator[Message]:
        ((key, record),) = batch[0].content.array_records.items()
        state = self._layout.flat({name: array.numpy() for name, array in record.items()})
        users = np.array([message.metadata.dst_node_id for message in batch]) - FIRST_NODE_ID
        split = self._participants.training.select(users)
        scores = self._participants.score(state, split, self.round)
        losses, errors = scores.losses, scores.errors
        if batch[0].metadata.message_type == "evaluate":
            outcomes: list[Any] = [{} if np.isfinite(loss) else NOT_FINITE for loss in losses]
            metrics = {"eval_loss": losses, "eval_error": errors}
        else:
            mu = _config(batch[0]).get("proximal-mu", 0.0)
            trained = self._train(state, users, np.isfinite(losses), mu)
            outcomes = [item if isinstance(item, str) else {key: item} for item in trained]
            metrics = {"train_loss": self._participants.as_reported(losses, split)}
        for index, (message, outcome) in enumerate(zip(batch, outcomes, strict=True)):
            if isinstance(outcome, str):
                yield refusal(message, outcome)
                continue
            theirs = MetricRecord({name: float(values[index]) for name, values in metrics.items()})
            theirs["num-examples"] = int(split.sizes[index])
            reply = Message(RecordDict(outcome | {"metrics": theirs}), reply_to=message)
            yield _clipped(message, reply) if outcome else reply

    def _train(
        self, state: ModelState, users: Indices, able: np.ndarray, mu: float
    ) -> list[ArrayRecord | str]:
        participants, split = self._participants, self._participants.training.select(users)
        dropped = participants.dropped(split, self.round)
        outcomes: list[ArrayRecord | str] = [DROPPED if gone else NOT_FINITE for gone in dropped]
        members = np.flatnonzero(able & ~dropped)
        changes, failed, _ = participants.train(
            state, split.select(members), None, self.round, split, mu
        )
        for member, change, drift in zip(members[~failed], *changes.on_host(), strict=True):
            moved = ModelState(state.parameters + change, state.buffers + drift)
            outcomes[member] = encode(**self._layout.named(moved))
        return outcomes


def _config(message: Message) -> dict[str, Any]:
    records = message.content.config_records.values()
    return {key: value for record in records for key, value in record.items()}


def _clipped(message: Message, reply: Message) -> Message:
    """Flower's client-side privacy wrappers count on the client to clip."""
    if "clipping_norm" not in _config(message):
        return reply
    context = node_context(message.metadata.dst_node_id)
    return adaptiveclipping_mod(message, context, lambda _message, _context: reply)
