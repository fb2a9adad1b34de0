"""Writes the report: one page that needs no other file, and on request its parts as files."""

import base64
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib import rc_context

from fedrobust._util.files import write_bytes
from fedrobust._util.plots import STYLE, rendered
from fedrobust.errors import WriteError
from fedrobust.report.figures import FIGURES, words_for
from fedrobust.report.study import Study
from fedrobust.report.tables import leading_tables, warnings_of, worst_users_table
from fedrobust.results.histogram import MAX_STRATEGIES_DRAWN
from fedrobust.results.measures import defined_mean


@rc_context(STYLE)
def write_report(study: Study, out: Path, parts: bool = False) -> None:
    """Parts that an earlier report left are written again or removed, so none is out of date."""
    parts = parts or (out / "tables.md").exists()
    tables, worst, cautions = leading_tables(study), worst_users_table(study), warnings_of(study)
    drawn, figures, words = _most_telling(study), [], words_for(study.leading)
    for name, (title, caption, draw) in FIGURES.items():
        for kind in ("png", "svg"):
            _remove(out / f"figures/{name}.{kind}")
        figure = draw(drawn)
        if figure is None:
            continue
        picture = rendered(figure, "png")
        encoded = base64.b64encode(picture).decode()
        figures.append((title.format(**words), caption.format(**words), encoded))
        if name == "histograms":
            write_bytes(out / "histogram.png", picture)
        if parts:
            write_bytes(out / f"figures/{name}.png", picture)
            write_bytes(out / f"figures/{name}.svg", rendered(figure, "svg"))
    if parts:
        # In the first table's note, so that they go wherever it is pasted.
        note = " ".join([tables[0].note, *(f"{line}." for line in cautions)])
        exported = [tables[0]._replace(note=note), *tables[1:], *([worst] if worst else [])]
        write_bytes(out / "tables.md", "\n".join(it.markdown() for it in exported).encode())
        write_bytes(out / "tables.tex", "\n".join(it.latex() for it in exported).encode())
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    facts = {"study": study, "drawn": len(drawn.runs), "tables": tables, "figures": figures}
    page = template.get_template("page.html.jinja").render(
        facts, worst=worst, cautions=cautions, settings=_settings(study)
    )
    write_bytes(out / "report.html", page.encode())


def _most_telling(study: Study) -> Study:
    """Keep the baseline and the best tails, where there are too many strategies to draw."""
    if len(study.runs) <= MAX_STRATEGIES_DRAWN:
        return study

    def badness(name: str) -> float:
        tail = defined_mean(study.statistic(study.runs[name].values(), "tail"))
        return math.inf if math.isnan(tail) else study.leading.sign * tail

    ranked = sorted(study.runs, key=lambda name: (name != study.baseline, badness(name)))
    kept = set(ranked[:MAX_STRATEGIES_DRAWN])
    runs = {name: runs for name, runs in study.runs.items() if name in kept}
    return replace(study, runs=runs)


def _settings(
    study: Study,
) -> tuple[dict[str, Any], list[tuple[str, dict[str, Any], dict[str, Any]]]]:
    """Return the baseline's settings, and each strategy's summary with what it changes."""
    usual = study.first.summary["settings"] | {"seed": None}
    rows = []
    for name in study.runs:
        summary = study.summary(name)
        own = summary["settings"] | {"seed": None}
        failed = {"users_failed": int(study.values(name, "users_failed").sum())}
        rows.append((name, summary | failed, {k: v for k, v in own.items() if v != usual.get(k)}))
    return {key: value for key, value in usual.items() if value}, rows


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot remove {path}: {error.strerror}") from error
