"""Finished runs as a notebook shows them: their tables and their histogram."""

import base64
from collections.abc import Sequence
from html import escape

import numpy as np
from matplotlib import rc_context

from fedrobust._util.plots import STYLE, rendered
from fedrobust.data.columns import TEST
from fedrobust.results import rows
from fedrobust.results.checkpoint import Failure
from fedrobust.results.histogram import MAX_STRATEGIES_DRAWN, histogram
from fedrobust.results.measures import ERROR, Measure, measures_of
from fedrobust.results.notes import notes_of
from fedrobust.settings import FEW_USERS


@rc_context(STYLE)
def as_html(results: Sequence[rows.Finished], failures: Sequence[Failure]) -> str:
    summaries = [result.summary for result in results]
    runs, (leading, *others) = rows.by_strategy(summaries), measures_of(summaries)
    notes = notes_of(runs)
    notes += [f"{strategy}, seed {seed}, failed: {error}" for strategy, seed, error in failures]
    values = rows.values_by_strategy(results, leading.name)
    drawn = {
        name: [np.array(list(run.values())) for run in values[name]]
        for name in list(runs)[:MAX_STRATEGIES_DRAWN]
    }
    figure = histogram(summaries[0]["dataset"], drawn, leading)
    picture = base64.b64encode(rendered(figure, "png")).decode()
    about = "Errors" if leading.name == ERROR else escape(leading.name)
    return "\n".join(
        [
            *_table(results, leading),
            *_groups_and_corruption(runs, leading, summaries[0]["dataset"]),
            *(f"<p>{escape(note)}</p>" for note in notes),
            f'<img alt="{about} by user" width="720" src="data:image/png;base64,{picture}">',
            *(line for measure in others for line in _table(results, measure)),
        ]
    )


def _table(results: Sequence[rows.Finished], measure: Measure) -> list[str]:
    runs = rows.by_strategy(result.summary for result in results)
    users = int((results[0].users["split"] == TEST).sum())
    if users < FEW_USERS:
        sites = rows.site_rows(runs, rows.values_by_strategy(results, measure.name), measure)
        head, lines = sites.head, sites.rows + sites.totals
    else:
        headings, found = rows.statistics_rows(runs, measure, users)
        head, lines = ["strategy", *headings], [[name, *cells] for name, _, cells in found]
    return _html(f"{results[0].summary['dataset']}: test {measure.unit.name}", head, lines)


def _groups_and_corruption(runs: rows.Runs, measure: Measure, dataset: str) -> list[str]:
    html, groups, corrupt = [], rows.group_rows(runs, measure), rows.corruption_rows(runs)
    if groups.rows:
        caption = f"{dataset}: test {measure.unit.name} by group"
        html += _html(caption, groups.head, groups.rows + groups.totals)
    if corrupt.rows:
        lines = [[name, *cells] for name, _, cells in corrupt.rows]
        html += _html(f"{dataset}: corrupt training users", ["strategy", *corrupt.headings], lines)
    return html


def _html(caption: str, head: list[str], lines: list[list[str]]) -> list[str]:
    return [
        f"<table><caption>{escape(caption)}</caption>",
        _row("th", head),
        *(_row("td", line) for line in lines),
        "</table>",
    ]


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
