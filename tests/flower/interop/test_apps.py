"""Apps that wait for nodes, apps of Flower's older API, and Flower's telemetry."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.server import strategy as older
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as stock

import fedrobust as fr
from fedrobust.flower import waiting


class Drawing(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(2)]

    def fit(self, parameters, config):
        time.sleep(0.01)  # lets another node's thread in, if the Grid allows that
        return [parameters[0] + np.random.random(2)], 1, {}  # noqa: NPY002


def run_older(make_strategy, client=Drawing):
    def server_fn(context):
        return ServerAppComponents(strategy=make_strategy(), config=ServerConfig(num_rounds=2))

    client_app = ClientApp(client_fn=lambda context: client().to_client())
    fr.run_flower_apps(ServerApp(server_fn=server_fn), client_app, 4)


def test_a_server_fn_app_trains_and_repeats():
    models = []

    def strategy():
        return older.FedAvg(
            fraction_evaluate=0,
            min_available_clients=4,
            evaluate_fn=lambda number, arrays, config: models.append(arrays[0]),
        )

    run_older(strategy)
    run_older(strategy)
    assert (models[2] > models[1]).all()
    np.testing.assert_allclose(models[:3], models[3:], rtol=1e-12)


@pytest.mark.parametrize("option", ["min_available_clients", "min_fit_clients"])
def test_a_server_fn_app_that_wants_too_many_nodes_fails(option):
    before = dict(vars(SimpleClientManager))
    with pytest.raises(fr.InputError, match="than the 4 there are: it wants 5"):
        run_older(lambda: older.FedAvg(**{option: 5}))
    assert dict(vars(SimpleClientManager)) == before


def test_a_server_fn_app_whose_clients_all_fail_is_an_error():
    class Broken(Drawing):
        def fit(self, parameters, config):
            raise KeyError("no such file")

    with pytest.raises(fr.FedrobustError, match=r"(?s)every node failed at train.*no such file"):
        run_older(older.FedAvg, Broken)


@pytest.mark.parametrize("options", [{}, {"fraction_fit": 0.5}])
def test_robust_fedavg_in_a_server_fn_app_asks_for_the_message_api(options):
    with pytest.raises(fr.InputError, match="needs Flower's Message API"):
        run_older(lambda: fr.RobustFedAvg(**options))


@pytest.mark.parametrize("option", ["min_available_nodes", "min_train_nodes"])
def test_a_wrapped_strategy_that_wants_too_many_nodes_fails_at_once(option):
    private = stock.DifferentialPrivacyServerSideFixedClipping(stock.FedAvg(**{option: 5}), 1, 1, 4)
    with (
        pytest.raises(fr.InputError, match="than the 4 there are: it wants 5"),
        fr.flower_grid(ClientApp(), 4) as grid,
    ):
        private.start(grid, ArrayRecord([np.zeros(1)]))


def test_a_loop_that_sleeps_for_nodes_fails_but_one_that_works_does_not(monkeypatch):
    def poll(between):
        with fr.flower_grid(ClientApp(), 4) as grid:
            for _ in range(8):
                grid.get_node_ids()
                between()

    monkeypatch.setattr(waiting, "MAX_IDLE_SECONDS", 0.05)
    poll(lambda: sum(range(2_000_000)))
    with pytest.raises(fr.InputError, match="waiting for more nodes than the 4 there are"):
        poll(lambda: time.sleep(0.05))


# Flower's one event goes to a server on loopback, which counts it.
TELEMETRY = """
import http.server, os, sys, threading
{imports}
from flwr.supercore import telemetry

class Counting(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        print("posted")
        self.send_response(200)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 0), Counting)
threading.Thread(target=server.serve_forever, daemon=True).start()
telemetry.TELEMETRY_EVENTS_URL = f"http://127.0.0.1:{{server.server_port}}"
telemetry.event(telemetry.EventType.PING).result()
print(os.environ["FLWR_DISABLE_UPDATE_CHECK"])
"""
LIGHT = "import fedrobust; assert not {'flwr', 'torch', 'ray'} & set(sys.modules)"


@pytest.mark.parametrize(
    ("imports", "chosen", "printed"),
    [
        ("import flwr, fedrobust", {}, ["1"]),
        (LIGHT, {}, ["1"]),
        (
            "import flwr, fedrobust",
            {"FLWR_TELEMETRY_ENABLED": "1", "FLWR_DISABLE_UPDATE_CHECK": "0"},
            ["posted", "0"],
        ),
    ],
    ids=["flwr first", "fedrobust first", "asked for"],
)
def test_telemetry_is_off_unless_asked_for(imports, chosen, printed, tmp_path):
    environment = {name: it for name, it in os.environ.items() if not name.startswith("FLWR_")}
    environment |= chosen | {"FLWR_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", TELEMETRY.format(imports=imports)]
    assert subprocess.check_output(command, env=environment, text=True).split() == printed
