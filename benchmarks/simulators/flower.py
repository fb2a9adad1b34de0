"""Stock Flower: its FedAvg and its Ray runtime.

It gets every advantage short of changing it: only as many nodes as a round needs, data that is
already scaled and mapped into memory, and a model that each actor builds once.
"""

import os
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn

from benchmarks.simulators.loop import train_user, user_loss
from benchmarks.trial import Trial
from fedrobust.runtime.actors import gpu_share
from fedrobust.runtime.placement import usable_cores

_resident: dict[str, Any] = {}


def _answer(trial: Trial, message: Message, context: Context) -> Message:
    if not _resident:
        _resident.update(work=trial.work, module=trial.network())
    work, module = _resident["work"], _resident["module"]
    number = int(str(message.content["config"]["server-round"]))
    x, y = work.user(
        work.cohorts[number - 1, int(context.node_config["partition-id"])], trial.device
    )
    module.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    content = RecordDict({"metrics": MetricRecord({"num-examples": len(y)})})
    if trial.case.evaluation:
        content.metric_records["metrics"]["loss"] = user_loss(trial, module, x, y)
    else:
        train_user(trial, module, x, y)
        content["arrays"] = ArrayRecord(module.state_dict())
    return Message(content, reply_to=message)


def run(trial: Trial) -> nn.Module | float:
    assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0", "start this through benchmarks.compare"
    case, module, nodes = trial.case, trial.initial_model(), trial.work.cohorts.shape[1]
    client, server, results = ClientApp(), ServerApp(), []
    for register in (client.train(), client.evaluate()):
        register(lambda message, context: _answer(trial, message, context))

    @server.main()
    def main(grid: Grid, _: Context) -> None:
        strategy = FedAvg(
            fraction_train=float(not case.evaluation),
            fraction_evaluate=float(case.evaluation),
            min_train_nodes=nodes,
            min_evaluate_nodes=nodes,
            min_available_nodes=nodes,
        )
        results.append(
            strategy.start(
                grid,
                ArrayRecord(module.state_dict()),
                case.rounds,
                evaluate_fn=lambda number, _: trial.end_round() if number else None,
            )
        )

    actors = trial.contender.processes or 1
    cpus = max(1, usable_cores() // actors)
    resources = {
        "num_cpus": cpus,
        "num_gpus": gpu_share(actors, 1) if trial.device == "cuda" else 0,
    }
    ray_options = {"address": "local", "include_dashboard": False, "num_cpus": actors * cpus}
    backend: Any = {"init_args": ray_options, "client_resources": resources}
    run_simulation(server, client, nodes, backend_config=backend)
    if case.evaluation:
        return float(str(results[0].evaluate_metrics_clientapp[case.rounds]["loss"]))
    module.load_state_dict(results[0].arrays.to_torch_state_dict())
    return module
