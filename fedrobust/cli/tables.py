"""The closing tables."""

import math
import re
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedrobust.data.split import TEST, TRAIN, VALIDATION
from fedrobust.results.measures import ERROR, Measure, measure_of, measures_of
from fedrobust.results.notes import notes_of
from fedrobust.results.result import Outcome
from fedrobust.results.rows import (
    SHARED,
    Sites,
    Statistics,
    attacks_of,
    by_strategy,
    corruption_rows,
    fairness_rows,
    group_rows,
    site_rows,
    statistics_rows,
    values_by_strategy,
)
from fedrobust.results.units import UNDEFINED
from fedrobust.settings import FEW_USERS

PADDING = 2


def print_outcome(outcome: Outcome, folder: Path) -> None:
    first, console = outcome.results[0], Console()
    summaries = [result.summary for result in outcome.results]
    runs, (leading, *others) = by_strategy(summaries), measures_of(summaries)
    users = {
        split: set(first.users["user"][first.users["split"] == split].tolist())
        for split in (TRAIN, VALIDATION, TEST)
    }
    has_few_users = len(users[TEST]) < FEW_USERS
    width = console.width if console.is_terminal else math.inf
    has_long_names = any("privacy" in it or SHARED in it for it in summaries)

    def on(split: str) -> str:
        whose = "unseen users" if split == TEST else "validation users"
        within = users[split] & users[TRAIN]
        return f"on {len(users[split]):,} " + (f"users' {split} examples" if within else whose)

    def over(split: str, measure: Measure, ending: str, *place: str) -> Table:
        found = statistics_rows(runs, measure, len(users[split]), *place)
        table = _statistics(outcome, f"{measure.unit.name} {ending}", found)
        if has_long_names or UNDEFINED in found.headings:
            _keep_names_whole(table, found, width)
        return table

    def tested(measure: Measure) -> list[Table]:
        if has_few_users:
            sites = site_rows(runs, values_by_strategy(outcome.results, measure.name), measure)
            return _by_columns(outcome, f"{measure.unit.name} {on(TEST)}", sites, width)
        return [over(TEST, measure, on(TEST))]

    tables = tested(leading)
    if VALIDATION in first.summary:
        validation = over(VALIDATION, leading, on(VALIDATION), VALIDATION)
        tables = [*tables, validation] if has_few_users else [validation, *tables]
    if (groups := group_rows(runs, leading)).rows:
        tables += _by_columns(outcome, f"{leading.unit.name} {on(TEST)}, by group", groups, width)
    if (corrupt := corruption_rows(runs)).rows:
        tables.append(_statistics(outcome, "corrupt training users", corrupt))
        _keep_names_whole(tables[-1], corrupt, width)
    for measure in others:
        tables += tested(measure)
    for attack in attacks_of(summaries):
        tables.append(
            over(TEST, measure_of(summaries, ERROR), f"under {attack}", "attacks", attack)
        )
    if any("fairness" in summary for summary in summaries):
        tables.append(_statistics(outcome, "fairness on test examples", fairness_rows(runs)))
    for table in tables:
        Console(width=max(console.width, table.min_width or 0)).print(table)
    for line in notes_of(runs):
        print(line)
    print(f"Wrote {folder}: report.html, histogram.png, summary.json, users.csv and the models")


def _statistics(outcome: Outcome, title: str, found: Statistics) -> Table:
    table, seeds = _empty(outcome, title), _seeds(outcome)
    table.add_column("strategy", overflow="fold")
    for heading in found.headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for name, count, cells in found.rows:
        table.add_row(Text(f"{name} ({count} of {seeds} seeds)" if count < seeds else name), *cells)
    for name, verdict in _failures(outcome):
        table.add_row(Text(name), verdict)
    return table


def _by_columns(outcome: Outcome, title: str, found: Sites, width: float) -> list[Table]:
    """A column for each strategy, in as many tables as it takes to fit the terminal."""
    head, sites, totals = found
    rows = sites + totals
    widths = _widths(head, rows)
    groups: list[list[int]] = []
    for column in range(1, len(head)):
        if not groups or sum(widths[it] for it in (*groups[-1], column)) + PADDING > width:
            groups.append([0])
        groups[-1].append(column)
    tables = []
    for group in groups:
        table = _empty(outcome, title)
        _widen(table, [widths[it] for it in group], width)
        for column in group:
            table.add_column(
                Text(head[column]), justify="right" if column else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*(_as_text(row[it]) for it in group), end_section=row is sites[-1])
        tables.append(table)
    if failures := [f"{name}: {verdict}" for name, verdict in _failures(outcome)]:
        tables[-1].caption = Text("\n".join([str(tables[-1].caption or ""), *failures]).strip())
    return tables


def _as_text(cell: str) -> Text:
    """A terminal would obey the escape codes in a site's or a group's name."""
    return Text(re.sub(r"[\x1b\x80-\x9f]", "?", cell))


def _keep_names_whole(table: Table, found: Statistics, width: float) -> None:
    lines = [[name, *cells] for name, _, cells in found.rows]
    _widen(table, _widths(["strategy", *found.headings], lines), width)


def _widths(head: list[str], rows: list[list[str]]) -> list[int]:
    return [max(map(cell_len, column)) + PADDING for column in zip(head, *rows, strict=True)]


def _widen(table: Table, widths: list[int], most: float) -> None:
    table.min_width = int(min(max(table.min_width or 0, sum(widths) + PADDING), most))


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
