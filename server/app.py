"""The deployable ServerApp: from the run config to a run folder."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

import fedrobust as fr
from fedrobust.cli.tables import print_outcome
from fedrobust.settings import Settings

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config: dict[str, Any] = {key.replace("-", "_"): it for key, it in context.run_config.items()}
    if not (out := Path(config["out"])).is_absolute():
        raise fr.InputError("set the run config's `out` to an absolute path on the server")
    seed = config.pop("seed")
    settings = {item.name: config[item.name] for item in fields(Settings) if item.name in config}
    outcome = fr.sweep(
        fr.Deployment(grid, config["nodes"], config["classes"]),
        config["model"],
        [config["strategy"]],
        seeds=[seed],
        out=out,
        resume=config["resume"],
        **settings,
    )
    print_outcome(outcome, out)
