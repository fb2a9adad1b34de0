import numpy as np
import pytest
from flwr.app import Array
from hypothesis import given
from hypothesis import strategies as st

import fedrobust as fr
from clients.app import MIN_EXAMPLES_SUMMED
from fedrobust.data.scaling import PIXELS, ScalingKind
from fedrobust.flower.client import client_app
from fedrobust.flower.grid import FIRST_NODE_ID, WorkerGrid, serve
from fedrobust.flower.nodes import Nodes, deal_by_size
from fedrobust.models.building import build_model
from fedrobust.models.matching import Match
from fedrobust.results.checkpoint import RunState
from fedrobust.runtime.workers import InProcessWorker
from fedrobust.settings import Settings
from fedrobust.simulation.plan import RunSpec
from fedrobust.simulation.run import Run
from fedrobust.training.trainer import Trainer, TrainerSetup
from tests.support.data import handwriting

ARRAYS = handwriting()
DATA = fr.Federation.from_arrays(ARRAYS["images"], ARRAYS["labels"], ARRAYS["writer"])
MODULE = build_model("linear", DATA.example_shape, DATA.classes, seed=0)


class Partitions:
    """Nodes in this process that each hold some of the users, and may tamper with their replies."""

    def __init__(self, *shares, tamper=lambda kind, content: None, **options):
        trainers = [
            Trainer(share, TrainerSetup(Match(MODULE, scaling=ScalingKind(PIXELS))))
            for share in shares
        ]
        handler = serve(client_app(lambda it: trainers[it.node_config["partition-id"]], **options))

        def answer(message):
            reply = handler(message)
            if message.metadata.dst_node_id == FIRST_NODE_ID:
                tamper(message.metadata.message_type, reply.content)
            return reply

        self.grid = WorkerGrid(InProcessWorker(answer), len(shares))

    def run(self, rule=None):
        settings = Settings(rounds=3, users_per_round=5, batch_size=4, lr=0.01, split="users")
        run = RunSpec("", rule or fr.MinMax(), settings)
        return Run(Nodes(self.grid), MODULE, run, RunState()).advance()


def shares(*positions):
    return [DATA.select(np.array(share)) for share in positions]


HALVES = shares(range(0, 12, 2), range(1, 12, 2))


@pytest.mark.parametrize("rule", [fr.MinMax(), fr.Median()])
def test_the_result_does_not_depend_on_who_holds_which_users(rule):
    parts = shares([1, 4, 7, 8], [0, 11], [2, 3, 5, 6, 9, 10], [1, 4, 7, 8])
    whole, spread = Partitions(DATA).run(rule), Partitions(*parts).run(rule)
    assert spread.ending.model.parameters == pytest.approx(whole.ending.model.parameters, abs=1e-7)
    assert spread.ending.users["loss"] == pytest.approx(whole.ending.users["loss"], abs=1e-5)


def test_two_nodes_that_use_the_same_ids_for_different_people_are_refused():
    others = fr.Federation.from_arrays(255 - ARRAYS["images"], ARRAYS["labels"], ARRAYS["writer"])
    with pytest.raises(fr.FedrobustError, match="user 0 is on two different nodes"):
        Nodes(Partitions(DATA, others).grid)


def changing(kind, record, name, change):
    def tamper(sent, content):
        if sent == kind and name in content[record]:
            content[record][name] = Array(change(content[record][name].numpy()))

    return tamper


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (changing("train", "change", "parameters", lambda it: it[:1]), r"parameters of shape \(1,"),
        (changing("train", "change", "parameters", lambda it: it.astype(str)), "of type <U"),
        (changing("train", "users", "ids", lambda it: it + 1), r"user \d+, who was not asked"),
        (changing("evaluate", "users", "ids", lambda it: np.r_[it, 1]), "users/ids of shape"),
        (changing("evaluate", "scores", "error", lambda it: it + 2), "impossible error"),
        (changing("query.totals", "totals", "sums", lambda it: it * np.nan), "NaN or infinite"),
        (changing("query.users", "hosted", "sizes", lambda it: it * 0), "with no examples"),
        (lambda kind, content: content.pop("outcome", None), "no readable outcome/failed"),
    ],
)
def test_a_malformed_reply_names_its_node(tamper, message):
    with pytest.raises(fr.FedrobustError, match=f"node {FIRST_NODE_ID} .*{message}"):
        Partitions(*HALVES, tamper=tamper).run()


@pytest.mark.parametrize("rule", [fr.FedAvg(), fr.Median()])
def test_a_non_finite_reply_counts_as_the_failure_of_its_users(rule):
    poisoned = changing("train", "change", "parameters", lambda it: it + np.inf)
    parts = shares(range(3), range(3, 12))
    admitted = changing("train", "outcome", "failed", np.ones_like)
    first, second = (Partitions(*parts, tamper=it).run(rule) for it in (poisoned, admitted))
    assert first.history["users_failed"].sum() > 0
    assert first.ending.model.parameters.any()
    assert np.array_equal(first.ending.model.parameters, second.ending.model.parameters)


def test_no_reply_holds_a_raw_example_even_from_a_node_with_only_one():
    lone = np.flatnonzero(Partitions(DATA).run().ending.users["split"] == "train")[0]
    image = DATA.features[DATA.offsets[lone]]
    own = fr.Federation.from_arrays(image[None], [3], [lone])
    others = DATA.select(np.delete(np.arange(12), lone))

    def leaks(**options):
        seen = []

        def watch(_, content):
            arrays = (
                it.numpy() for record in content.array_records.values() for it in record.values()
            )
            seen.extend(
                np.array_equal(array.ravel()[: image.size], image.ravel()) for array in arrays
            )

        Partitions(own, others, tamper=watch, **options).run()
        return any(seen)

    assert leaks()
    assert not leaks(min_summed=MIN_EXAMPLES_SUMMED)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=50), st.integers(1, 6))
def test_hands_differ_by_at_most_one_user(sizes, shards):
    loads = np.bincount(deal_by_size(np.array(sizes), shards), sizes, minlength=shards)
    assert loads.max() - loads.min() <= max(sizes)
