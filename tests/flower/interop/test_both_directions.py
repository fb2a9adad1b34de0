"""Flower's strategies and apps on our Grids, and our rules in Flower's apps."""

import copy
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as stock
from torch import nn

import fedrobust as fr
from fedrobust._util.randomness import round_keys, user_keys
from fedrobust._util.seeding import seeded_globals
from fedrobust.data.split import split_data
from fedrobust.runtime.local_cluster import QUIET_ENVIRONMENT, offline_home
from fedrobust.settings import Settings
from fedrobust.training.local_step import LocalStep
from fedrobust.training.schedule import shuffled_epochs
from tests.flower.ordinary import ordinary_client
from tests.support.data import random_federation
from tests.support.files import ROOT
from tests.support.runs import flat, quietly

DATA = random_federation([3, 9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11, 6, 8])
TRAINING = split_data(DATA, Settings(split="users"))["train"].users
torch.manual_seed(0)
MLP = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
NORMALISED = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))
OPTIONS = {"users_per_round": len(TRAINING), "batch_size": 7, "lr": 0.1}
NO_EVALUATION = {"fraction_evaluate": 0.0}


def batches_of(partition, number):
    """The very batches that a simulation gives this training user."""
    user = TRAINING[[partition]]
    keys = round_keys(user_keys(DATA.users[user]), 0, number)
    plan = shuffled_epochs(
        DATA.offsets[user], DATA.sizes[user], keys, epochs=1, batch_size=7, step=LocalStep(0.1)
    )
    x, y = torch.from_numpy(DATA.features), torch.from_numpy(DATA.labels)
    return [(x[rows[:n]], y[rows[:n]]) for rows, n in zip(plan.rows, plan.counts, strict=True)]


def one_at_a_time(strategy, module=MLP, rounds=1, client=None, workers=0):
    client = client or ordinary_client(module, batches_of)
    with fr.flower_grid(client, len(TRAINING), workers=workers) as grid:
        arrays = ArrayRecord(module.state_dict())
        result = strategy.start(grid, arrays, rounds, train_config=ConfigRecord({"lr": 0.1}))
    return result.arrays.to_torch_state_dict()


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), atol=1e-6, rtol=0, check_dtype=False)
    assert (ours["0.weight"] - MLP[0].weight).abs().max() > 1e-3


def test_our_fedavg_is_flowers():
    ours = quietly(DATA, MLP, "fedavg", rounds=1, **OPTIONS).model.state_dict()
    assert_same(ours, one_at_a_time(stock.FedAvg(**NO_EVALUATION)))


def test_our_qfedavg_and_fedprox_are_flowers():
    for spec, theirs in (
        ("qfedavg:q=2,weighting=equal", stock.QFedAvg(0.1, q=2, **NO_EVALUATION)),
        ("fedprox:mu=3", stock.FedProx(proximal_mu=3, **NO_EVALUATION)),
    ):
        ours = quietly(DATA, MLP, spec, rounds=2, **OPTIONS).model.state_dict()
        assert_same(ours, one_at_a_time(theirs, rounds=2))


STOCK = {
    "fedavg": lambda: stock.FedAvg(**NO_EVALUATION),
    "fedadam": lambda: stock.FedAdam(eta=0.01, **NO_EVALUATION),
    "krum": lambda: stock.Krum(num_malicious_nodes=1, **NO_EVALUATION),
    "median": lambda: stock.FedMedian(**NO_EVALUATION),
    "qfedavg": lambda: stock.QFedAvg(0.1, q=1, **NO_EVALUATION),
    "fedprox": lambda: stock.FedProx(proximal_mu=2, **NO_EVALUATION),
}


@pytest.mark.parametrize("name", STOCK)
def test_batched_training_behind_the_grid_equals_one_user_at_a_time(name):
    batched = quietly(DATA, MLP, STOCK[name](), rounds=3, **OPTIONS)
    assert "fused" in batched.summary["training_path"]
    assert_same(batched.model.state_dict(), one_at_a_time(STOCK[name](), rounds=3))


@pytest.mark.parametrize("side", ["Server", "Client"])
def test_privacy_wrappers_clip_each_user_and_add_the_same_noise(side):
    class SameNoise(getattr(stock, f"DifferentialPrivacy{side}SideFixedClipping")):
        def aggregate_train(self, server_round, replies):
            with seeded_globals(5, server_round):  # the two Grids seed at different moments
                return super().aggregate_train(server_round, replies)

    def private():
        return SameNoise(STOCK["fedavg"](), 0.5, clipping_norm=0.05, num_sampled_clients=7)

    client = ordinary_client(MLP, batches_of, mods=[fixedclipping_mod] * (side == "Client"))
    batched = quietly(DATA, MLP, private(), rounds=2, **OPTIONS).model.state_dict()
    assert_same(batched, one_at_a_time(private(), rounds=2, client=client))


@pytest.mark.usefixtures("no_report")
def test_stock_sampling_and_noise_repeat_and_leave_the_callers_generators_alone(tmp_path):
    private = stock.DifferentialPrivacyServerSideFixedClipping(stock.FedAvg(0.5), 0.1, 1, 3)
    before = random.getstate()
    first, second = (
        quietly(DATA, MLP, private, users_per_round=None, out=tmp_path / name) for name in "ab"
    )
    assert random.getstate() == before
    assert np.array_equal(flat(first.model), flat(second.model))
    assert first.history["users_trained"].tolist() == [3, 3, 3]
    assert np.isfinite(first.history["eval_loss"]).all()
    assert (tmp_path / "a/users.csv").read_bytes() == (tmp_path / "b/users.csv").read_bytes()
    assert np.array_equal(flat(fr.load_model(tmp_path / "a", model=MLP).model), flat(first.model))


def test_a_stock_strategy_never_sees_a_non_finite_update_and_counters_stay_integers():
    data = copy.deepcopy(DATA)
    data.features[data.offsets[TRAINING[0]]] = np.nan
    result = quietly(data, NORMALISED, stock.FedMedian(), **OPTIONS)
    assert result.summary["users_failed"] == 3
    assert np.isfinite(flat(result.model)).all()
    assert result.model[0].num_batches_tracked.dtype == torch.int64


def test_a_run_whose_every_round_is_discarded_is_an_error():
    private = stock.DifferentialPrivacyServerSideFixedClipping(stock.FedAvg(), 0.1, 1, 7)
    with pytest.raises(fr.FedrobustError, match="no round changed the model"):
        quietly(DATA, MLP, private, user_dropout=0.7, **OPTIONS)


def test_waiting_for_nodes_that_will_never_come_is_an_error():
    with pytest.raises(fr.InputError, match="waiting for more nodes than the 4 there are"):
        quietly(DATA, MLP, stock.FedAvg(min_available_nodes=50))


@pytest.mark.slow
def test_whole_apps_with_state_and_randomness_repeat_in_process_and_on_ray():
    client, server = ClientApp(), ServerApp()

    @client.query()
    def draw(message, context):
        total = context.state.setdefault("sum", MetricRecord({"value": 0.0}))
        total["value"] += torch.rand(1).item() + random.random() + context.run_config["offset"]
        assert context.node_config["num-partitions"] == 5
        return Message(RecordDict({"sum": total}), reply_to=message)

    @server.main()
    def main(grid, context):
        nodes = random.sample(grid.get_node_ids(), 3)
        replies = grid.send_and_receive([Message(RecordDict(), it, "query") for it in nodes * 2])
        context.state["out"] = MetricRecord(
            {"sums": [it.content["sum"]["value"] for it in replies]}
        )

    def sums(**options):
        context = fr.run_flower_apps(server, client, 5, run_config={"offset": 10}, **options)
        return context.state["out"]["sums"]

    here = sums()
    assert here == sums(workers=2) != sums(seed=1)
    assert len(set(here)) == 6
    assert [value // 10 for value in here] == [1, 1, 1, 2, 2, 2]


def test_clients_that_all_fail_are_an_error():
    with pytest.raises(fr.FedrobustError, match=r"(?s)every node failed at train.*ZeroDivision"):
        one_at_a_time(stock.FedAvg(), client=ordinary_client(MLP, lambda *_: 1 / 0))


@pytest.mark.parametrize("spec", ["superquantile", "minmax", "afl", "qfedavg", "median"])
def test_our_rules_on_ordinary_clients_give_the_simulations_model(spec):
    server = {"server_optimizer": "yogi"}
    ours = quietly(DATA, NORMALISED, spec, rounds=3, **OPTIONS, **server).model.state_dict()
    theirs = one_at_a_time(fr.RobustFedAvg(spec, **server, **NO_EVALUATION), NORMALISED, rounds=3)
    torch.testing.assert_close(ours, dict(theirs), atol=2e-6, rtol=0)


def test_a_missing_loss_names_its_key():
    client = ordinary_client(MLP, batches_of, loss_key="my_loss")
    with pytest.raises(fr.InputError, match="'train_loss'; its metrics are: num-examples, my_loss"):
        one_at_a_time(fr.RobustFedAvg(**NO_EVALUATION), client=client)
    for strategy in (
        fr.RobustFedAvg("fedavg", **NO_EVALUATION),
        fr.RobustFedAvg(loss_key="my_loss", **NO_EVALUATION),
    ):
        assert one_at_a_time(strategy, client=client).keys() == MLP.state_dict().keys()


def test_an_ordinary_client_with_a_nan_is_left_out():
    def poisoned(partition, number):
        return [
            (x * (np.nan if partition == 2 else 1), y) for x, y in batches_of(partition, number)
        ]

    class WithoutThird(fr.Aggregator):
        def weights(self, cohort):
            return cohort.sizes * (cohort.users != TRAINING[2])

    strategy = fr.RobustFedAvg("fedavg", **NO_EVALUATION)
    theirs = one_at_a_time(strategy, client=ordinary_client(MLP, poisoned))
    assert_same(quietly(DATA, MLP, WithoutThird(), rounds=1, **OPTIONS).model.state_dict(), theirs)


IN_FLOWERS_RUNTIME = """
import json, sys
import fedrobust as fr
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from tests.flower.interop import test_both_directions as t

server = ServerApp()
batches = [[t.batches_of(user, number) for number in (1, 2)] for user in range(7)]

@server.main()
def main(grid, context):
    strategy = fr.RobustFedAvg("minmax", fraction_evaluate=0.0, min_train_nodes=7)
    arrays = strategy.start(grid, ArrayRecord(t.MLP.state_dict()), 2).arrays
    json.dump({name: it.numpy().tolist() for name, it in arrays.items()}, open(sys.argv[1], "w"))

client = t.ordinary_client(t.MLP, lambda user, number: batches[user][number - 1])
ray = {"address": "local", "num_cpus": 1, "include_dashboard": False}
resources = {"num_cpus": 1, "num_gpus": 0}
run_simulation(server, client, 7, backend_config={"init_args": ray, "client_resources": resources})
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_our_strategy_in_flowers_own_runtime(tmp_path):
    with offline_home() as home:
        environment = os.environ | QUIET_ENVIRONMENT | {"HOME": home}
        command = [sys.executable, "-c", IN_FLOWERS_RUNTIME, tmp_path / "model.json"]
        subprocess.run(command, env=environment, cwd=ROOT, check=True, timeout=300)
    theirs = json.loads((tmp_path / "model.json").read_text())
    ours = quietly(DATA, MLP, "minmax", rounds=2, **OPTIONS).model.state_dict()
    assert_same(ours, {name: torch.tensor(values) for name, values in theirs.items()})
