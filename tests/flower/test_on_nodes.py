"""What differs in a deployment: states stay on their nodes, and noise is secret."""

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.flower.client import client_app
from fedrobust.flower.grid import SimulatedGrid, answer, node_context
from fedrobust.simulation.prepare import prepare
from fedrobust.training.trainer import Trainer, TrainerSetup
from tests.support.data import random_federation
from tests.support.runs import flat
from tests.support.tasks import job

pytestmark = pytest.mark.usefixtures("no_kernels")

DATA = random_federation([8, 14, 6, 8, 10, 12])
SETTINGS = {"rounds": 3, "users_per_round": 4, "split": "within", "progress": False}


class TwoSites(SimulatedGrid):
    """Each holds half the users, and keeps its context between messages as a SuperNode does."""

    def __init__(self, data, model, scaling="auto"):
        super().__init__(2)
        halves = (data.select(np.arange(it, len(data.users), 2)) for it in range(2))
        prepared = [prepare(half, model, None, scaling, outputs=data.outputs) for half in halves]
        trainers = [Trainer(it.data, TrainerSetup(it.match)) for it in prepared]
        self._app = client_app(lambda context: trainers[context.node_config["partition-id"]])
        self.contexts, self.states_sent = {}, 0

    def deliver(self, messages):
        for message in messages:
            node = message.metadata.dst_node_id
            reply = answer(self._app, message, self.contexts.setdefault(node, node_context(node)))
            if not reply.has_error():
                self.states_sent += sum(len(it.content.get("kept", ())) for it in (message, reply))
            yield reply


@pytest.mark.parametrize(
    "method", ["fedavg:algorithm=scaffold", "minmax:algorithm=scaffold", "tilted:algorithm=fedper"]
)
def test_states_stay_on_their_nodes_and_give_the_simulations_result(method):
    sites = TwoSites(DATA, "mlp")
    simulated = fr.simulate(DATA, "mlp", method, **SETTINGS)
    for _ in range(2):  # the second run must not find the first one's states
        deployed = fr.simulate(fr.Deployment(sites, 2, 3), "mlp", method, **SETTINGS)
        assert deployed.users["loss"] == pytest.approx(simulated.users["loss"], rel=1e-4)
    assert sites.states_sent == 0
    assert all(context.state.array_records for context in sites.contexts.values())


@pytest.mark.parametrize(("name", "model"), [("sequence", "char-gru"), ("multilabel", "mlp")])
def test_other_tasks_and_metrics_give_the_simulations_result(name, model):
    data, options = job(name).data(), SETTINGS | {"metrics": ["f1"]}
    deployment = fr.Deployment(TwoSites(data, model), 2, data.outputs)
    deployed, simulated = (fr.simulate(it, model, **options) for it in (deployment, data))
    assert flat(deployed.model) == pytest.approx(flat(simulated.model), abs=1e-5)
    assert deployed.users["f1"] == pytest.approx(simulated.users["f1"], nan_ok=True)


def test_noise_does_not_follow_from_the_seed():
    deployment = fr.Deployment(TwoSites(DATA, "linear", "none"), 2, 3)
    first, second = (fr.simulate(deployment, "linear", dp_noise=1, **SETTINGS) for _ in range(2))
    assert first.summary["privacy"]["secret_noise"]
    assert not np.isclose(flat(first.model), flat(second.model), rtol=0, atol=1e-7).any()


@pytest.mark.parametrize("options", [{"aggregator": "central"}, {"corrupt": "random-labels"}])
def test_what_needs_all_the_data_in_one_place_is_refused(options):
    with pytest.raises(fr.InputError, match=r"different nodes|for simulations"):
        fr.simulate(fr.Deployment(TwoSites(DATA, "linear"), 2, 3), "linear", **SETTINGS | options)
