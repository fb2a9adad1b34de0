"""What a local algorithm keeps of each user: on the driver in a simulation, else on their node."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message

from fedrobust._util.arrays import Arrays, joined, section
from fedrobust._util.indices import Indices
from fedrobust.aggregators.base import Vector
from fedrobust.algorithms.base import LocalAlgorithm
from fedrobust.data.split import Split
from fedrobust.flower.nodes import Nodes, Request
from fedrobust.flower.protocol import Reply, encode
from fedrobust.flower.references import refer_to
from fedrobust.results.state_store import StateStore
from fedrobust.training.local_users import KeptStates, weighted_sums


class UserStates:
    """The server's side. Only users who have been drawn have a state.

    Any simulated node may serve any user, so their states travel with the messages.

    Attributes:
        means: Of the algorithm's `averaged` entries, as the next users to train are told them.
    """

    def __init__(
        self, nodes: Nodes, text: str, algorithm: LocalAlgorithm, saved: Arrays, file: Path | None
    ) -> None:
        self._nodes, self.algorithm = nodes, algorithm
        self.are_on_nodes = not nodes.are_simulated
        # A node may outlive a run, and must not take its states for the next one's.
        shelf = uuid.uuid4().hex if self.are_on_nodes else ""
        self._record = ConfigRecord({"text": text, "shelf": shelf})
        self._store = StateStore(file, section(saved, "store"))
        zeros = {name: np.zeros((), np.float32) for name in self.algorithm.averaged}
        self.means: Arrays = section(saved, "means") or zeros

    def attach(self, request: Request, split: Split) -> None:
        for members, message in zip(request.members, request.messages, strict=True):
            message.content["algorithm"] = self._record
            message.content["means"] = refer_to(**self.means)
            message.content["kept"] = record_of(self._of(split.users[members]))

    def keep(self, request: Request, replies: list[Reply], split: Split, failed: Any) -> None:
        if self.are_on_nodes:
            return
        for members, reply in zip(request.members, replies, strict=True):
            states = states_in(reply.content.array_records["kept"], len(members))
            for member, state in zip(members, states, strict=True):
                if state and not failed[member]:
                    self._store.put(int(split.users[member]), state, request.round)

    def sums(self, split: Split, weights: Vector) -> Arrays:
        """Return these users' weighted sum of each averaged entry."""
        if not (self.are_on_nodes and self.algorithm.averaged):
            return weighted_sums(self._of(split.users), weights, self.algorithm.averaged)
        request = self._nodes.request("query.states", split, weights, shared_out=False)
        self.attach(request, split)
        records = [it.content.array_records["sums"] for it in self._nodes.exchange(request)]
        return {
            name: np.asarray(sum(it[name].numpy() for it in records))
            for name in self.algorithm.averaged
        }

    def save(self) -> Arrays:
        return joined(store=self._store.commit(), means=self.means)

    def _of(self, users: Indices) -> KeptStates:
        return [self._store.get(user) for user in users.tolist()]


def record_of(kept: KeptStates) -> ArrayRecord:
    return refer_to(**joined(**{str(index): state for index, state in enumerate(kept)}))


def states_in(record: Mapping[str, Any], users: int) -> KeptStates:
    kept: KeptStates = [{} for _ in range(users)]
    for key, array in record.items():
        index, _, name = key.partition("/")
        kept[int(index)][name] = array.numpy()
    return kept


def states_on_node(message: Message, context: Context, users: Indices) -> KeptStates:
    shelf = message.content["algorithm"]["shelf"]
    if not shelf:
        return states_in(message.content.array_records["kept"], len(users))
    held: Mapping[str, Any] = context.state.array_records
    records = (held.get(f"{shelf!s}/{user}", {}) for user in users)
    return [{name: array.numpy() for name, array in record.items()} for record in records]


def keep_on_node(
    message: Message, context: Context, users: Indices, kept: KeptStates, failed: Any
) -> KeptStates:
    """Return the states that go back to the driver."""
    shelf = message.content["algorithm"]["shelf"]
    if not shelf:
        return kept
    for user, state, has_failed in zip(users, kept, failed, strict=True):
        if not has_failed:
            context.state[f"{shelf!s}/{user}"] = encode(**state)
    return []
