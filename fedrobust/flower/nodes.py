"""The server's view of the nodes: who hosts which users, and how work is dealt out to them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedrobust._util.indices import Indices, deal_by_size
from fedrobust.data.columns import SPLITS
from fedrobust.data.scaling import ScalingKind
from fedrobust.data.split import Split
from fedrobust.errors import FedrobustError
from fedrobust.flower.grid import WorkerGrid
from fedrobust.flower.protocol import Reply
from fedrobust.flower.references import refer_to

SECONDS_TO_JOIN = 120
SECONDS_TO_REPLY = 3600
SHARED_FACTS = (
    "example-shape", "task", "target-shape", "scaling", "pixel-mean", "pixel-std", "groups",
    "own-split", "user-groups",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    """One message per node, and for each, which of the users asked about it covers."""

    messages: list[Message]
    members: list[Indices]
    ids: NDArray[Any] | None = None
    round: int = 0

    def replies(self, received: Iterable[Message]) -> list[Reply]:
        """Return the replies in the order of the messages. Each must be about its own users."""
        by_node = {reply.metadata.src_node_id: reply for reply in received}
        replies = []
        for index, message in enumerate(self.messages):
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            kind += f" in round {self.round}" if self.round else ""
            if node not in by_node:
                raise FedrobustError(f"node {node} did not answer {kind}")
            if by_node[node].has_error():
                raise FedrobustError(f"a node failed at {kind}:\n{by_node[node].error.reason}")
            reply = Reply(node, by_node[node].content)
            replies.append(reply)
            if self.ids is not None:
                asked = self.ids[self.members[index]]
                named = reply.array("users", "ids", asked.shape, "iuU")
                wrong = named.astype(str) != asked.astype(str)
                if wrong.any():
                    raise reply.fault(f"is about user {named[wrong][0]}, who was not asked of it")
        return replies


class Nodes:
    """All users, in the order of their ids, whichever nodes hold them.

    Nodes with the same data are replicas and share their work; in simulation, all are replicas.
    Otherwise a user must be on one node only.
    """

    def __init__(self, grid: Grid, expected: int = 1) -> None:
        self.grid, self.are_simulated = grid, isinstance(grid, WorkerGrid)
        self._ids = _wait_for_nodes(grid, expected)
        replies = {reply.node: reply for reply in self.ask_all("query.users")}
        facts: dict[int, Any] = {node: reply.content["node"] for node, reply in replies.items()}
        # Flower's node ids are random, so they must not decide the order of a sum.
        self._ids.sort(key=lambda node: (facts[node]["rank"], facts[node]["fingerprint"]))
        first = facts[self._ids[0]]
        for key in SHARED_FACTS:
            if any(other[key] != first[key] for other in facts.values()):
                raise FedrobustError(f"the nodes' data differ in {key}")
        self.dataset: str = first["dataset"]
        self.example_shape: tuple[int, ...] = tuple(first["example-shape"])
        self.task: str = first["task"]
        self.target_shape: tuple[int, ...] = tuple(first["target-shape"])
        self.vocabulary: int = max(other["vocabulary"] for other in facts.values())
        inputs, target = first["scaling"]
        pixels = tuple(first["pixel-mean"]), tuple(first["pixel-std"])
        self.scaling_kind = ScalingKind(inputs, target, *pixels)
        self.groups: int = first["groups"]
        self.classes: int = max(other["classes"] for other in facts.values())

        replicas: dict[str, list[int]] = {}
        for node in self._ids:
            replicas.setdefault(facts[node]["fingerprint"], []).append(node)
        self.fingerprint = " ".join(replicas)
        self._replicas = list(replicas.values())
        ids, sizes = zip(*(_hosted(replies[group[0]]) for group in self._replicas), strict=True)
        self.users, order, counts = np.unique(np.concatenate(ids), True, return_counts=True)
        if (counts > 1).any():
            raise FedrobustError(f"user {self.users[counts.argmax()]} is on two different nodes")
        self.sizes: Indices = np.concatenate(sizes)[order]
        self.given: Indices | None = None
        if first["own-split"]:
            given = [
                replies[group[0]].array("hosted", "given", (len(part), len(SPLITS)), "i")
                for group, part in zip(self._replicas, ids, strict=True)
            ]
            self.given = np.concatenate(given)[order]
        self.user_groups: NDArray[np.str_] | None = None
        if first["user-groups"]:
            names = [
                replies[group[0]].array("hosted", "groups", part.shape, "U")
                for group, part in zip(self._replicas, ids, strict=True)
            ]
            self.user_groups = np.concatenate(names)[order]
        self._group = np.repeat(np.arange(len(ids)), [len(part) for part in ids])[order]
        self.position_on_node = np.concatenate([np.arange(len(part)) for part in ids])[order]

    @property
    def are_replicas(self) -> bool:
        """Whether every node has every user."""
        return len(self._replicas) == 1

    def request(
        self,
        kind: str,
        split: Split,
        weights: NDArray[np.float64] | None = None,
        round: int = 0,
        shared_out: bool = True,
        **records: Any,
    ) -> Request:
        """Write to the nodes about these users. Unless `shared_out`, one replica takes all."""
        request = Request([], [], self.users[split.users], round)
        records["range"] = ConfigRecord(split.example_range._asdict())
        for group, replicas in enumerate(self._replicas):
            in_group = np.flatnonzero(self._group[split.users] == group)
            shards = deal_by_size(split.sizes[in_group], len(replicas) if shared_out else 1)
            for shard, node in enumerate(replicas):
                members = in_group[shards == shard]
                if len(members):
                    per_user = {} if weights is None else {"weights": weights[members]}
                    positions = self.position_on_node[split.users[members]]
                    content = records | {"users": refer_to(positions=positions, **per_user)}
                    request.messages.append(Message(RecordDict(content), node, kind))
                    request.members.append(members)
        return request

    def exchange(self, request: Request) -> list[Reply]:
        received = self.grid.send_and_receive(request.messages, timeout=SECONDS_TO_REPLY)
        return request.replies(received)

    def ask_all(self, kind: str, **records: Any) -> list[Reply]:
        messages = [Message(RecordDict(records), node, kind) for node in self._ids]
        return self.exchange(Request(messages, []))


def _hosted(reply: Reply) -> tuple[NDArray[Any], Indices]:
    ids = reply.array("hosted", "ids", None, "iuU")
    sizes = reply.array("hosted", "sizes", ids.shape, "i")
    if (sizes < 1).any():
        raise reply.fault("lists a user with no examples")
    return ids, sizes


def _wait_for_nodes(grid: Grid, expected: int) -> list[int]:
    deadline = time.monotonic() + SECONDS_TO_JOIN
    while len(ids := list(grid.get_node_ids())) < expected:
        if time.monotonic() > deadline:
            raise FedrobustError(
                f"only {len(ids)} of {expected} nodes joined in {SECONDS_TO_JOIN} s"
            )
        time.sleep(0.5)
    return ids
