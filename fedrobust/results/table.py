"""The closing table."""

from functools import reduce
from operator import getitem
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedrobust.data.split import TEST, VALIDATION
from fedrobust.results.result import Outcome
from fedrobust.results.statistics import HEADINGS, Unit

FAIRNESS = {
    "p_percent": ("p%", Unit("", 1, ".1f")),
    "parity_violation": ("parity violation", Unit("", 1, ".3f")),
}


def print_outcome(outcome: Outcome, folder: Path) -> None:
    first, console = outcome.results[0], Console()
    unit, within = Unit.of(first.summary), first.summary["settings"]["split"] == "within"

    def on(side: str) -> str:
        whose = "unseen users" if side == TEST else "validation users"
        users = int((first.users["split"] == side).sum())
        return f"on {users:,} " + (f"users' {side} examples" if within else whose)

    errors = {key: (heading, unit) for key, heading in HEADINGS.items()}
    if VALIDATION in first.summary:
        console.print(_table(outcome, f"{unit.name} {on(VALIDATION)}", errors, VALIDATION))
    console.print(_table(outcome, f"{unit.name} {on(TEST)}", errors))
    for attack in first.summary.get("attacks", ()):
        console.print(_table(outcome, f"{unit.name} under {attack}", errors, "attacks", attack))
    if "fairness" in first.summary:
        console.print(_table(outcome, "fairness on test examples", FAIRNESS, "fairness"))
    print(f"Wrote {folder}: report.html, histogram.png, summary.json, users.csv and the models")


def _table(
    outcome: Outcome, title: str, columns: dict[str, tuple[str, Unit]], *place: str
) -> Table:
    """One row a strategy, of the statistics at this place in its runs' summaries."""
    by_strategy: dict[str, list[dict[str, float]]] = {}
    for result in outcome.results:
        facts = reduce(getitem, place, result.summary)
        by_strategy.setdefault(result.summary["strategy"], []).append(facts)
    seeds = max(map(len, by_strategy.values()))
    title = f"{outcome.results[0].summary['dataset']}: {title}"
    caption = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else None
    table = Table(title=Text(title), caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
    table.min_width = len(title)
    table.add_column("strategy", overflow="fold")
    for heading, _ in columns.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for strategy, runs in by_strategy.items():
        cells = (unit.spread([run[key] for run in runs]) for key, (_, unit) in columns.items())
        fewer = f" ({len(runs)} of {seeds} seeds)" * (len(runs) < seeds)
        table.add_row(Text(strategy + fewer), *cells)
    for strategy, seed, error in outcome.failures:
        verdict = "diverged" if error.startswith("training diverged") else "failed"
        table.add_row(Text(f"{strategy}, seed {seed}"), verdict)
    return table
