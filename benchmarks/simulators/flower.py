"""Stock Flower: its FedAvg and its Ray runtime.

It gets every advantage short of changing it: only as many nodes as a round needs, data that is
already scaled and mapped into memory, a model that each actor builds once, and no frozen weights
in its messages.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn

from benchmarks.cases import Work, exchanged
from benchmarks.simulators.loop import train_user, user_loss
from benchmarks.trial import Trial
from fedrobust.runtime.actors import gpu_share
from fedrobust.runtime.placement import usable_cores

_resident: dict[Path, tuple[Work, nn.Module]] = {}


def _answer(trials: Sequence[Trial], message: Message, context: Context) -> Message:
    trial = trials[int(str(message.content["config"]["trial"]))]
    if trial.folder not in _resident:
        _resident[trial.folder] = trial.work, trial.network()
    work, module = _resident[trial.folder]
    number = int(str(message.content["config"]["server-round"]))
    x, y = work.user(
        work.cohorts[number - 1, int(context.node_config["partition-id"])], trial.device
    )
    received = message.content.array_records["arrays"].to_torch_state_dict()
    module.load_state_dict(received, strict=False)
    content = RecordDict({"metrics": MetricRecord({"num-examples": len(y)})})
    if trial.case.evaluation:
        content.metric_records["metrics"]["loss"] = user_loss(trial, module, x, y)
    else:
        train_user(trial, module, x, y)
        content["arrays"] = ArrayRecord(exchanged(module))
    return Message(content, reply_to=message)


def _serve(trial: Trial, grid: Grid, nodes: int, config: ConfigRecord) -> nn.Module | float:
    case, module = trial.case, trial.initial_model()
    strategy = FedAvg(
        fraction_train=float(not case.evaluation),
        fraction_evaluate=float(case.evaluation),
        min_train_nodes=nodes,
        min_evaluate_nodes=nodes,
        min_available_nodes=nodes,
    )
    result = strategy.start(
        grid,
        ArrayRecord(exchanged(module)),
        case.rounds,
        train_config=config,
        evaluate_config=config,
        evaluate_fn=lambda number, _: trial.end_round() if number else None,
    )
    if case.evaluation:
        return float(str(result.evaluate_metrics_clientapp[case.rounds]["loss"]))
    module.load_state_dict(result.arrays.to_torch_state_dict(), strict=False)
    return module


def run(trial: Trial) -> nn.Module | float:
    return run_all([trial])[0]


def run_all(trials: Sequence[Trial]) -> list[nn.Module | float]:
    """Run trials with cohorts of one size on the same actors, which are slow to start."""
    assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0", "start this through benchmarks.measure"
    (nodes,) = {trial.work.cohorts.shape[1] for trial in trials}
    client, server = ClientApp(), ServerApp()
    outcomes: list[nn.Module | float] = []
    for register in (client.train(), client.evaluate()):
        register(lambda message, context: _answer(trials, message, context))

    @server.main()
    def main(grid: Grid, _: Context) -> None:
        for index, trial in enumerate(trials):
            outcomes.append(_serve(trial, grid, nodes, ConfigRecord({"trial": index})))

    actors = trials[0].contender.processes or 1
    cpus = max(1, usable_cores() // actors)
    resources = {
        "num_cpus": cpus,
        "num_gpus": gpu_share(actors, 1) if trials[0].device == "cuda" else 0,
    }
    ray_options = {"address": "local", "include_dashboard": False, "num_cpus": actors * cpus}
    backend: Any = {"init_args": ray_options, "client_resources": resources}
    run_simulation(server, client, nodes, backend_config=backend)
    return outcomes
