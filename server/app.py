"""The deployable ServerApp: from the run config to a run folder."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedrobust.cli.tables import print_outcome
from fedrobust.data.scaling import PIXELS
from fedrobust.errors import InputError
from fedrobust.flower.nodes import Nodes
from fedrobust.models.building import as_in_format_1, build_model, is_built_in, name_of, reseeded
from fedrobust.models.matching import Match, Sample, match
from fedrobust.results.environment import versions
from fedrobust.results.folder import RunFolder
from fedrobust.results.identity import model_code
from fedrobust.results.predictor import ModelSignature
from fedrobust.settings import Settings
from fedrobust.simulation.format1 import is_format_1, with_old_defaults
from fedrobust.simulation.plan import plan_runs, with_cohort
from fedrobust.simulation.scheduler import Runner, Task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config: dict[str, Any] = {key.replace("-", "_"): it for key, it in context.run_config.items()}
    if not (out := Path(config["out"])).is_absolute():
        raise InputError("set the run config's `out` to an absolute path on the server")
    settings = {item.name: config[item.name] for item in fields(Settings) if item.name in config}
    (run,) = plan_runs([config["strategy"]], [config["seed"]], settings)
    with RunFolder(out, config["resume"]) as folder:
        nodes = Nodes(grid, expected=config["nodes"])
        shape, model = nodes.example_shape, config["model"]
        module, drawn = (
            build_model(model, shape, config["classes"], it) for it in (0, config["seed"])
        )
        # The server has no data, so it examines the model on noise.
        noise = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0))
        sample = Sample(noise, np.arange(nodes.classes or 2), nodes.classes)
        threshold = match(Match(module), sample, is_built_in(model)).threshold
        if is_format_1(folder.begun):
            module, drawn = (as_in_format_1(it, model) for it in (module, drawn))
        code = None if is_built_in(model) else model_code(model, module)
        module = reseeded(module, drawn)
        pixels = nodes.scaling_kind.inputs == PIXELS
        interface = ModelSignature(shape, config["classes"], pixels, threshold=threshold)
        if is_format_1(folder.begun):
            run = with_old_defaults(run)
        shared = {"dataset": nodes.dataset, "data_fingerprint": nodes.fingerprint}
        run = run._replace(
            settings=run.settings.with_split(len(nodes.users), nodes.given is not None)
        )
        task = Task(with_cohort(run, None, len(nodes.users)), module, shards=config["nodes"])
        runner = Runner(
            [task],
            interface,
            folder,
            shared | {"model": name_of(model), "model_code": code, "scaling": "auto"},
        )
        runner.one_after_another(lambda _: nodes)
        runner.summarize({"versions": versions()})
        runner.report()
    print_outcome(runner.outcome, out)
