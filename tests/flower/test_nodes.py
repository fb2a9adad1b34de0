import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedrobust as fr
from fedrobust.experiment import run_experiment
from fedrobust.flower.client import client_app
from fedrobust.flower.grid import WorkerGrid, serve
from fedrobust.flower.nodes import Nodes, deal_by_size
from fedrobust.models.networks import reference_network
from fedrobust.settings import Settings
from fedrobust.training.trainer import Trainer, TrainerSetup
from tests.helpers import flat, handwriting

ARRAYS = handwriting()
DATA = fr.Federation.from_arrays(ARRAYS["images"], ARRAYS["labels"], ARRAYS["writer"])
MODULE = reference_network("linear", DATA.example_shape, DATA.classes, seed=0)


class Partitions:
    """Workers in this process that each hold some of the users."""

    def __init__(self, *shares):
        setup = TrainerSetup(MODULE, 4, 5, "cpu", "float32")
        trainers = [Trainer(share, setup) for share in shares]
        app = client_app(lambda context: trainers[context.node_config["partition-id"]])
        self.handlers = [serve(app, rank) for rank in range(len(shares))]

    def __len__(self):
        return len(self.handlers)

    def submit(self, rank, request):
        return lambda: self.handlers[rank](request)


def test_the_result_does_not_depend_on_who_holds_which_users():
    def run(*shares):
        nodes = Nodes(WorkerGrid(Partitions(*(DATA.select(np.array(share)) for share in shares))))
        settings = Settings(rounds=3, users_per_round=5, batch_size=4, lr=0.01)
        quiet = {"label": "", "progress": False, "announce_path": False}
        return run_experiment(nodes, MODULE, fr.MinMax(), settings, **quiet)

    whole, spread = run(range(12)), run([1, 4, 7, 8], [0, 11], [2, 3, 5, 6, 9, 10], [1, 4, 7, 8])
    assert flat(spread.model) == pytest.approx(flat(whole.model), abs=1e-7)
    assert spread.users["loss"] == pytest.approx(whole.users["loss"], abs=1e-5)


def test_two_nodes_that_use_the_same_ids_for_different_people_are_refused():
    others = fr.Federation.from_arrays(255 - ARRAYS["images"], ARRAYS["labels"], ARRAYS["writer"])
    with pytest.raises(fr.FedrobustError, match="user 0 is on two different nodes"):
        Nodes(WorkerGrid(Partitions(DATA, others)))


@given(st.lists(st.integers(1, 500), min_size=1, max_size=50), st.integers(1, 6))
def test_hands_differ_by_at_most_one_user(sizes, hands):
    loads = np.bincount(deal_by_size(np.array(sizes), hands), sizes, minlength=hands)
    assert loads.max() - loads.min() <= max(sizes)
