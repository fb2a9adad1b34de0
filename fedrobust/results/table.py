"""The closing table."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedrobust.data.split import TEST, VALIDATION
from fedrobust.results.result import Outcome, Result
from fedrobust.results.statistics import HEADINGS, Unit


def print_outcome(outcome: Outcome, folder: Path) -> None:
    for side in (VALIDATION, TEST):
        if side == TEST or side in outcome.results[0].summary:
            Console().print(error_table(outcome, side))
    print(f"Wrote {folder}: report.html, histogram.png, summary.json, users.csv and the models")


def error_table(outcome: Outcome, side: str) -> Table:
    """One row a strategy, with the standard deviation where there are several seeds."""
    by_strategy: dict[str, list[Result]] = {}
    for result in outcome.results:
        by_strategy.setdefault(result.summary["strategy"], []).append(result)
    first, seeds = outcome.results[0], max(map(len, by_strategy.values()))
    unit, users = Unit.of(first.summary), int((first.users["split"] == side).sum())
    whose = "unseen users" if side == TEST else "validation users"
    if first.summary["settings"]["split"] == "within":
        whose = f"users' {side} examples"
    title = f"{first.summary['dataset']}: {unit.name} on {users:,} {whose}"
    caption = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else None
    table = Table(title=Text(title), caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
    table.min_width = len(title)
    table.add_column("strategy", overflow="fold")
    for heading in HEADINGS.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for strategy, runs in by_strategy.items():
        facts = [run.summary if side == TEST else run.summary[side] for run in runs]
        cells = (unit.spread([run[key] for run in facts]) for key in HEADINGS)
        table.add_row(
            Text(strategy + f" ({len(runs)} of {seeds} seeds)" * (len(runs) < seeds)), *cells
        )
    for strategy, seed, error in outcome.failures:
        verdict = "diverged" if error.startswith("training diverged") else "failed"
        table.add_row(Text(f"{strategy}, seed {seed}"), verdict)
    return table
