"""The deployable ServerApp: from the run config to a run folder."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedrobust.aggregators.spec import parse_spec
from fedrobust.errors import InputError
from fedrobust.experiment import run_experiment
from fedrobust.flower.nodes import Nodes
from fedrobust.models.checks import check_model
from fedrobust.models.networks import reference_network
from fedrobust.results.environment import versions
from fedrobust.results.folder import RunFolder
from fedrobust.results.table import print_outcome
from fedrobust.settings import Settings

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    spec, model, out = str(config["strategy"]), str(config["model"]), Path(str(config["out"]))
    if not out.is_absolute():
        raise InputError("set the run config's `out` to an absolute path on the server")
    aggregator = parse_spec(spec)
    settings = Settings(
        rounds=int(config["rounds"]),
        users_per_round=int(config["users-per-round"]),
        local_epochs=int(config["local-epochs"]),
        batch_size=int(config["batch-size"]),
        lr=float(config["lr"]),
        seed=int(config["seed"]),
    )
    with RunFolder(out) as folder:
        nodes = Nodes(grid, expected=int(config["nodes"]))
        module = reference_network(
            model, nodes.example_shape, int(config["classes"]), settings.seed
        )
        check_model(module, nodes.example_shape, nodes.classes)
        result = run_experiment(
            nodes, module, aggregator, settings, label=spec, progress=True, announce_path=True
        )
        folder.add(result, {"model": model, "versions": versions()})
    print_outcome(folder)
