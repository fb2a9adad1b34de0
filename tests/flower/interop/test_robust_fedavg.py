"""RobustFedAvg on the replies that real clients send, against Flower's own FedAvg."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedAvgM, FedMedian

import fedrobust as fr

NODES = 5
START = {"w": np.zeros(2, "float32"), "bn.running_mean": np.ones(3, "float32")}


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(it)) for name, it in arrays.items()})


def shifted(arrays, node, number):
    return {name: it + node**2 for name, it in arrays.items()}


def run(strategy, train=shifted, start=START, rounds=2, sizes=None, tested=None, **options):
    """`train(arrays, node, round)` gives a node's arrays, and `sizes(node, round)` its examples."""
    client = ClientApp()

    @client.train()
    def on_train(message, context):
        node, number = (
            context.node_config["partition-id"],
            message.content["config"]["server-round"],
        )
        arrays = {name: it.numpy() for name, it in message.content["arrays"].items()}
        metrics = MetricRecord({"num-examples": sizes(node, number) if sizes else node + 1})
        if metrics["num-examples"]:
            metrics["train_loss"] = 1.0 + node
        content = RecordDict({"theirs": record(train(arrays, node, number)), "numbers": metrics})
        return Message(content, reply_to=message)

    @client.evaluate()
    def on_evaluate(message, context):
        node = context.node_config["partition-id"]
        size = tested[node] if tested else 1
        metrics = MetricRecord({"num-examples": size, "loss": float(node) if size else np.nan})
        return Message(RecordDict({"numbers": metrics}), reply_to=message)

    with fr.flower_grid(client, NODES) as grid:
        return strategy.start(grid, record(start), rounds, **options)


def arrays_of(result):
    return {name: it.numpy() for name, it in result.arrays.items()}


def assert_same_arrays(ours, theirs, tolerance=1e-5):
    ours, theirs = arrays_of(ours), arrays_of(theirs)
    assert {name: (it.shape, it.dtype) for name, it in ours.items()} == {
        name: (it.shape, it.dtype) for name, it in theirs.items()
    }
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("seed", range(40))
def test_arrays_that_come_go_and_change_shape_or_type_give_flowers_model(seed):
    def draw(number, node):
        layout, values = (
            np.random.default_rng([seed, number]),
            np.random.default_rng([node, number]),
        )
        arrays = {}
        for name in ("a", "b", "bn.running_var"):
            shape = [(), (0,), (2, 3), (2, 3), (2, 3)][layout.integers(5)]
            dtype = layout.choice(["float32", "float32", "float64", "complex64"])
            if layout.random() < 0.7:
                real, imaginary = values.normal(size=(2, *shape))
                arrays[name] = np.array(real + 1j * imaginary if dtype[0] == "c" else real, dtype)
        return dict(reversed(arrays.items())) if node % 2 else arrays

    def train(arrays, node, number):
        seen = sum(float(np.abs(it).sum()) for it in arrays.values()) / 10
        return {name: it + seen for name, it in draw(number, node).items()}

    ours, theirs = (run(it, train, draw(0, 0), 3) for it in (fr.RobustFedAvg("fedavg"), FedAvg()))
    assert_same_arrays(ours, theirs)


@pytest.mark.parametrize("sent", [True, False])
def test_infinite_masks_and_bounds_are_not_divergence(sent):
    fixed = {"mask": np.array([0, -np.inf], "float32"), "least": np.array(np.inf, "float32")}

    def train(arrays, node, number):
        return {"w": arrays["w"] + node, "mask": fixed["mask"], "least": np.float32(node)}

    start = {"w": START["w"]} | (fixed if sent else {})
    assert_same_arrays(run(fr.RobustFedAvg("fedavg"), train, start), run(FedAvg(), train, start))


def test_whole_numbers_keep_their_type_unless_the_clients_change_it():
    def train(arrays, node, number):
        return {"count": arrays["count"] + 3, "on": np.array(node > 0), "w": arrays["w"] + 0.25}

    start = {"count": np.array(0), "w": np.array([0])}
    found = arrays_of(run(fr.RobustFedAvg("fedavg"), train, start))
    assert {name: (it.dtype.kind, it.item()) for name, it in found.items()} == {
        "count": ("i", 6),
        "on": ("b", True),
        "w": ("f", pytest.approx(0.5)),
    }


def test_a_rule_that_combines_updates_also_gets_buffers_and_new_arrays():
    class Middle(fr.FedAvg):
        def combine(self, updates, weights, cohort):
            return np.median(updates, axis=0)

        combine_buffers = combine

    def train(arrays, node, number):
        arrays = {"new": np.ones(2, "float32")} | arrays
        return {name: it + (1e9 if node == 0 else node) for name, it in arrays.items()}

    assert_same_arrays(run(fr.RobustFedAvg(Middle()), train), run(FedMedian(), train))


def test_momentum_is_flowers_and_survives_a_new_array():
    ours = fr.RobustFedAvg("fedavg", server_optimizer="momentum", server_lr=1, server_momentum=0.5)
    start = {"w": np.zeros(2)}
    theirs = run(FedAvgM(server_momentum=0.5), start=start, rounds=3)
    assert_same_arrays(run(ours, start=start, rounds=3), theirs)
    grown = run(ours, lambda arrays, *_: {"new": np.ones(3)} | arrays, start, rounds=3)
    assert arrays_of(grown)["new"].tolist() == [1, 1, 1]


def test_nodes_that_disagree_on_the_arrays_are_named():
    with pytest.raises(fr.InputError, match=r"'w', node 2 has shape \(1,\) and node 3 has shape"):
        run(fr.RobustFedAvg(), lambda arrays, node, number: {"w": np.zeros(node + 1)})


def test_nodes_without_examples_count_for_nothing():
    def train(arrays, node, number):
        return shifted(arrays, node, number) if node == 2 else {}

    result = run(
        fr.RobustFedAvg(), train, sizes=lambda node, _: int(node == 2), tested=[0, 1, 0, 3, 0]
    )
    assert arrays_of(result)["w"].tolist() == [8, 8]
    assert result.evaluate_metrics_clientapp[2]["loss"] == 2.5
    result = run(fr.RobustFedAvg(), tested=[0] * NODES)
    assert (len(result.train_metrics_clientapp), result.evaluate_metrics_clientapp) == (2, {})


@pytest.mark.parametrize("rounds", [1, 50])
def test_a_run_that_never_trains_names_the_cause(rounds):
    with pytest.raises(fr.InputError, match="reported 0 examples under 'num-examples'"):
        run(fr.RobustFedAvg(), sizes=lambda *_: 0, rounds=rounds)
    with pytest.raises(fr.DivergedError, match="lower the learning rate"):
        run(fr.RobustFedAvg(), lambda *_: {"w": np.full(2, np.nan)}, rounds=rounds)


def test_one_empty_round_is_skipped():
    result = run(fr.RobustFedAvg("fedavg"), sizes=lambda node, number: number - 1)
    assert arrays_of(result)["w"] == pytest.approx([6, 6])


def test_a_rate_that_is_no_number_matters_only_to_rules_that_need_it():
    config = ConfigRecord({"lr": [0.1, 0.01]})
    assert_same_arrays(run(fr.RobustFedAvg("fedavg"), train_config=config), run(FedAvg()))
    with pytest.raises(fr.InputError, match=r"train_config\['lr'\]"):
        run(fr.RobustFedAvg("qfedavg"), train_config=config)


@pytest.mark.parametrize("rule", ["afl", "minmax", "superquantile"])
def test_a_loop_of_ones_own_may_start_at_any_round_and_nodes_may_join_late(rule):
    class Resumed(fr.RobustFedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            grid.connected = range(3, NODES) if server_round == 1 else range(NODES)
            return super().configure_train(server_round + 10, arrays, config, grid)

    metrics = run(Resumed(rule)).train_metrics_clientapp
    assert [it["train_loss"] for it in metrics.values()] == pytest.approx([41 / 9, 55 / 15])
