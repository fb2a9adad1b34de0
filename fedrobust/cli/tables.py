"""The closing tables."""

import math
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedrobust.data.split import TEST, TRAIN, VALIDATION
from fedrobust.results.result import Outcome, errors_by_strategy
from fedrobust.results.rows import (
    FAIRNESS,
    Columns,
    by_strategy,
    error_columns,
    no_better_than_constant,
    site_rows,
    statistics_rows,
)
from fedrobust.results.units import Unit
from fedrobust.settings import FEW_USERS

PADDING = 2


def print_outcome(outcome: Outcome, folder: Path) -> None:
    first, console = outcome.results[0], Console()
    unit, summary = Unit.of(first.summary), first.summary
    users = {
        split: set(first.users["user"][first.users["split"] == split].tolist())
        for split in (TRAIN, VALIDATION, TEST)
    }

    def on(split: str) -> str:
        whose = "unseen users" if split == TEST else "validation users"
        within = users[split] & users[TRAIN]
        return f"on {len(users[split]):,} " + (f"users' {split} examples" if within else whose)

    errors = error_columns(unit, len(users[TEST]))
    tables = []
    width = console.width if console.is_terminal else math.inf
    if VALIDATION in summary:
        columns = error_columns(unit, len(users[VALIDATION]))
        tables.append(_statistics(outcome, f"{unit.name} {on(VALIDATION)}", columns, VALIDATION))
    if len(users[TEST]) < FEW_USERS:
        tables = _sites(outcome, f"{unit.name} {on(TEST)}", unit, width) + tables
    else:
        tables.append(_statistics(outcome, f"{unit.name} {on(TEST)}", errors))
    for attack in summary.get("attacks", ()):
        title = f"{unit.name} under {attack}"
        tables.append(_statistics(outcome, title, errors, "attacks", attack))
    if "fairness" in summary:
        tables.append(_statistics(outcome, "fairness on test examples", FAIRNESS, "fairness"))
    for table in tables:
        Console(width=max(console.width, table.min_width or 0)).print(table)
    for line in no_better_than_constant(by_strategy(it.summary for it in outcome.results)):
        print(line)
    print(f"Wrote {folder}: report.html, histogram.png, summary.json, users.csv and the models")


def _statistics(outcome: Outcome, title: str, columns: Columns, *place: str) -> Table:
    """One row a strategy, of the statistics at this place in its runs' summaries."""
    rows = statistics_rows(by_strategy(it.summary for it in outcome.results), columns, *place)
    table, seeds = _empty(outcome, title), _seeds(outcome)
    table.add_column("strategy", overflow="fold")
    for heading, _ in columns.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for name, count, cells in rows:
        table.add_row(Text(f"{name} ({count} of {seeds} seeds)" if count < seeds else name), *cells)
    for name, verdict in _failures(outcome):
        table.add_row(Text(name), verdict)
    return table


def _sites(outcome: Outcome, title: str, unit: Unit, width: float) -> list[Table]:
    """Sites by strategies, in as many tables as it takes to fit the terminal."""
    runs = by_strategy(it.summary for it in outcome.results)
    head, rows = site_rows(runs, errors_by_strategy(outcome.results), unit)
    widths = [max(map(cell_len, column)) + PADDING for column in zip(head, *rows, strict=True)]
    groups: list[list[int]] = []
    for column in range(1, len(head)):
        if not groups or sum(widths[it] for it in (*groups[-1], column)) + PADDING > width:
            groups.append([0])
        groups[-1].append(column)
    tables = []
    for group in groups:
        table = _empty(outcome, title)
        needed = max(table.min_width or 0, sum(widths[it] for it in group) + PADDING)
        table.min_width = int(min(needed, width))
        for column in group:
            table.add_column(
                Text(head[column]), justify="right" if column else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*(Text(row[it]) for it in group), end_section=row is rows[-3])
        tables.append(table)
    if failures := [f"{name}: {verdict}" for name, verdict in _failures(outcome)]:
        tables[-1].caption = Text("\n".join([str(tables[-1].caption or ""), *failures]).strip())
    return tables


def _empty(outcome: Outcome, title: str) -> Table:
    title, seeds = f"{outcome.results[0].summary['dataset']}: {title}", _seeds(outcome)
    caption = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else None
    table = Table(title=Text(title), caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
    table.min_width = len(title)
    return table


def _seeds(outcome: Outcome) -> int:
    return len({result.summary["seed"] for result in outcome.results})


def _failures(outcome: Outcome) -> list[tuple[str, str]]:
    return [
        (f"{name}, seed {seed}", "diverged" if error.startswith("training diverged") else "failed")
        for name, seed, error in outcome.failures
    ]
