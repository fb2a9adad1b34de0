"""The main job: every strategy with every seed, into one run folder and one table."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.panel import Panel
from rich.text import Text

from fedrobust.aggregators.spec import parse_spec
from fedrobust.data.download import UnreachableError
from fedrobust.data.federation import Federation
from fedrobust.data.sources import load
from fedrobust.settings import PRESETS
from fedrobust.terminal import notices

DEFAULT_STRATEGIES = ("fedavg", "fedavg:weighting=equal", "superquantile:theta=0.5", "minmax")


def compare(
    *,
    data: str | None,
    strategy: list[str] | None,
    model: str,
    seed: list[int] | None,
    preset: str,
    workers: int | None,
    device: str,
    precision: str,
    out: Path | None,
    **overrides: Any,
) -> None:
    """Take the flags of `fedrobust run`, by their names."""
    given = {name: value for name, value in overrides.items() if value is not None}
    planned = [
        (spec, parse_spec(spec), replace(PRESETS[preset][model], seed=number, **given))
        for number in dict.fromkeys(seed or [0])
        for spec in dict.fromkeys(strategy or DEFAULT_STRATEGIES)
    ]

    # PyTorch takes a second or two to import, so mistakes in the flags above are reported first.
    from fedrobust.results.folder import RunFolder
    from fedrobust.results.table import print_outcome
    from fedrobust.runtime.placement import resolve_device
    from fedrobust.simulation import Run, simulate_runs

    device = resolve_device(device)
    with RunFolder(out or Path("runs", time.strftime("%Y%m%d-%H%M%S"))) as folder:
        federation = _femnist_or_stand_in() if data is None else load(data)
        runs = [Run(*plan) for plan in planned]
        simulate_runs(federation, model, runs, workers, device, precision, folder, True)
    print_outcome(folder)


def _femnist_or_stand_in() -> Federation:
    try:
        return load("femnist")
    except UnreachableError as error:
        message = (
            f"FEMNIST is not available: {error}.\n"
            "Running on generated-glyphs instead. These are NOT real writers.\n"
            "For real ones, run again when online, or pass --data with a local copy."
        )
        notices.print(
            Panel(Text(message), title="Generated data", style="bold yellow"), soft_wrap=False
        )
        return load("glyphs")
