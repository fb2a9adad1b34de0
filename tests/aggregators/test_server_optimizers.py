"""The server's optimisers against Flower's and PyTorch's."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as stock

import fedrobust as fr
from fedrobust.aggregators.server_optimizers import ServerOptimizer
from tests.support.data import random_federation
from tests.support.runs import flat, quietly


@pytest.mark.parametrize(("kind", "theirs"), [("adam", stock.FedAdam), ("yogi", stock.FedYogi)])
def test_adaptive_server_steps_are_flowers(kind, theirs):
    updates = np.random.default_rng(0).normal(size=(20, 6)) * np.geomspace(1, 1e-3, 20)[:, None]
    client = ClientApp()

    @client.train()
    def train(message, context):
        (start,) = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([start + updates[message.content["config"]["server-round"] - 1]])
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    strategy = theirs(eta=0.05, beta_1=0.9, beta_2=0.99, tau=1e-4, fraction_evaluate=0)
    with fr.flower_grid(client, 2, workers=0) as grid:
        result = strategy.start(grid, ArrayRecord([np.zeros(6)]), len(updates))

    optimizer, ours = ServerOptimizer(kind, lr=0.05), np.zeros(6)
    for number, update in enumerate(updates, start=1):
        # Flower's FedAdam corrects the bias of its moments in its rate. The paper's does not.
        correction = np.sqrt(1 - 0.99 ** (number + 1)) / (1 - 0.9 ** (number + 1))
        ours = optimizer.step(ours, update, decay=correction if kind == "adam" else 1)
    assert ours == pytest.approx(result.arrays.to_numpy_ndarrays()[0])


def test_server_momentum_on_one_full_batch_step_is_pytorchs():
    data, model = random_federation([6, 9, 4, 7]), torch.nn.Linear(6, 3)
    server = {"server_optimizer": "momentum", "server_lr": 0.5}
    result = quietly(data, model, rounds=5, users_per_round=2, lr=0.2, **server)
    rows = data.rows(np.flatnonzero(result.users["split"] == "train"))
    x, y = torch.from_numpy(data.features[rows]), torch.from_numpy(data.labels[rows])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert flat(result.model) == pytest.approx(flat(model), abs=1e-6)


def test_a_step_that_overflows_changes_neither_the_model_nor_the_optimiser():
    optimizer = ServerOptimizer("adam")
    assert optimizer.step(np.zeros(1, np.float32), np.full(1, 1e30, np.float32)) is None
    assert not optimizer.state
