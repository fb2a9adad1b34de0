"""The `fedrobust` command. It is its own process, and is judged by the run folder it leaves."""

import csv
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from benchmarks import text_nets
from benchmarks.trial import Trial


def arguments(trial: Trial, out: Path) -> list[str]:
    """Nothing stops a command early, so it takes only the rounds that are timed."""
    case = replace(trial.case, planned_rounds=None)
    flags: dict[str, object] = {
        "data": trial.data,
        **case.data_set.columns,
        "model": case.model_spec,
        "task": f"{text_nets.__file__}:MaskedTokens" if case.has_named_inputs else None,
        "preset": "paper",  # the default one may set limits, such as clipping, that no flag lifts
        "strategy": case.strategy,
        "workers": trial.contender.processes,
        "device": trial.device,
        "precision": trial.contender.precision,
        "out": out,
        **asdict(case.settings),
    }
    given = (f"--{key.replace('_', '-')}={it}" for key, it in flags.items() if it is not None)
    return ["run", *given]


def report(trial: Trial, out: Path) -> dict[str, Any]:
    """Return what `trial.py` reports of the other contenders, as far as the folder tells."""
    (run,) = out.glob("runs/*")
    with (run / "history.csv").open() as history:
        seconds = [float(row["seconds"]) for row in csv.DictReader(history)]
    module = trial.case.network()
    module.load_state_dict(load_file(run / "model.safetensors"), strict=False)
    return {
        "round_seconds": seconds,
        "loss": trial.work.test_loss(trial.case, module, trial.device),
        "path": json.loads((out / "summary.json").read_text())["runs"][0]["training_path"],
    }
