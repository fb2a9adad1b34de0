"""The closing table."""

import statistics

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedrobust.results.folder import RunFolder
from fedrobust.results.result import Result, by_strategy

COLUMNS = {
    "mean": "mean_error",
    "p10": "p10_error",
    "p90": "p90_error",
    "worst 10%": "worst_decile_error",
}


def print_outcome(folder: RunFolder) -> None:
    Console().print(error_table(folder.results))
    print(f"Wrote {folder.path}: histogram.png, summary.json, users.csv and the models")


def error_table(results: list[Result]) -> Table:
    """One row a strategy, with the standard deviation where there are several seeds."""
    first, seeds = results[0], len({result.summary["seed"] for result in results})
    title = f"{first.summary['dataset']}: error in % on {len(first.test_errors):,} unseen users"
    caption = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else None
    table = Table(title=Text(title), caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
    table.min_width = len(title)
    table.add_column("strategy", overflow="fold")
    for heading in COLUMNS:
        table.add_column(heading, justify="right", no_wrap=True)
    for strategy, runs in by_strategy(results).items():
        cells = (_cell([100 * run.summary[key] for run in runs]) for key in COLUMNS.values())
        table.add_row(Text(strategy), *cells)
    return table


def _cell(values: list[float]) -> str:
    spread = f"±{statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}"
