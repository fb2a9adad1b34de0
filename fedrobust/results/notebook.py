"""Finished runs as a notebook shows them: their table and their histogram."""

import base64
from collections.abc import Sequence
from html import escape

import numpy as np
from matplotlib import rc_context

from fedrobust._util.plots import STYLE, rendered
from fedrobust.results import rows
from fedrobust.results.checkpoint import Failure
from fedrobust.results.histogram import MAX_STRATEGIES_DRAWN, histogram
from fedrobust.results.units import Unit
from fedrobust.settings import FEW_USERS


@rc_context(STYLE)
def as_html(
    summaries: Sequence[rows.Summary], errors: rows.Errors, failures: Sequence[Failure]
) -> str:
    runs = rows.by_strategy(summaries)
    unit, dataset = Unit.of(summaries[0]), summaries[0]["dataset"]
    users = len(next(iter(errors.values()))[0])
    if users < FEW_USERS:
        head, lines = rows.site_rows(runs, errors, unit)
    else:
        columns = rows.error_columns(unit, users)
        head = ["strategy", *(heading for heading, _ in columns.values())]
        lines = [[name, *cells] for name, _, cells in rows.statistics_rows(runs, columns)]
    notes = rows.no_better_than_constant(runs)
    notes += [f"{strategy}, seed {seed}, failed: {error}" for strategy, seed, error in failures]
    drawn = {
        name: [np.array(list(run.values())) for run in errors[name]]
        for name in list(errors)[:MAX_STRATEGIES_DRAWN]
    }
    picture = base64.b64encode(rendered(histogram(dataset, drawn, unit), "png")).decode()
    return "\n".join(
        [
            f"<table><caption>{escape(dataset)}: test {unit.name}</caption>",
            _row("th", head),
            *(_row("td", line) for line in lines),
            "</table>",
            *(f"<p>{escape(note)}</p>" for note in notes),
            f'<img alt="Errors by user" width="720" src="data:image/png;base64,{picture}">',
        ]
    )


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
