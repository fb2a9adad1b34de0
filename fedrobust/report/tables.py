"""The report's tables as plain text cells, and their export to Markdown and LaTeX."""

import re
from typing import NamedTuple

import numpy as np

from fedrobust.metrics.summary import HEADINGS
from fedrobust.report.differences import Difference, paired_difference
from fedrobust.report.study import Study
from fedrobust.results.rows import (
    CONSTANT,
    FAIRNESS,
    Columns,
    constants,
    error_columns,
    no_better_than_constant,
    site_rows,
    statistics_rows,
)
from fedrobust.results.units import Unit

WORST_USERS = 8
COMPARED = {key: HEADINGS[key] for key in ("mean_error", "p90_error", "worst_decile_error")}
COMPARED_AMONG_FEW = {"mean_error": "mean", "worst_error": "worst site"}
_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$",
    "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " ",
} | {character: "\\" + character for character in "&%$#_{}"}  # fmt: skip


class Table(NamedTuple):
    title: str
    note: str
    head: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            return "| " + " | ".join(map(_as_markdown, cells)) + " |"

        rule = "|---|" + "--:|" * (len(self.head) - 1)
        table = [line(self.head), rule, *map(line, self.rows)]
        return "\n".join(
            [f"## {_as_markdown(self.title)}\n", *table, f"\n{_as_markdown(self.note)}\n"]
        )

    def latex(self) -> str:
        def line(cells: list[str]) -> str:
            return " & ".join(map(_as_latex, cells)) + r" \\"

        return "\n".join(
            [
                r"\begin{table}\centering",
                rf"\caption{{{_as_latex(f'{self.title}. {self.note}')}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.head) - 1)}}}\hline",
                line(self.head) + r" \hline",
                *map(line, self.rows),
                r"\hline\end{tabular}\end{table}" + "\n",
            ]
        )


def warnings_of(study: Study) -> list[str]:
    """What a reader must know before the tables."""
    lines = no_better_than_constant(study.summaries)
    for name, summaries in study.summaries.items():
        if caveat := next((it["caveat"] for it in summaries if "caveat" in it), None):
            lines.append(f"{name}: {caveat}")
    return lines


def leading_tables(study: Study) -> list[Table]:
    """The tables above the figures."""
    tables = [sites_table(study)] if study.has_few_users else []
    tables += [errors_table(study), differences_table(study), *assessment_tables(study)]
    return [table for table in tables if table.rows]


def sites_table(study: Study) -> Table:
    errors = {
        name: [dict(zip(run.users.tolist(), run.errors, strict=True)) for run in runs.values()]
        for name, runs in study.runs.items()
    }
    note = "With several seeds, the mean and standard deviation over those that tested the site."
    head, rows = site_rows(study.summaries, errors, study.unit)
    return Table(f"Test {study.unit.name} at each site", note, head, rows)


def errors_table(study: Study) -> Table:
    note = (
        f"Over {len(study.first.users):,} test users, each counting once. With several seeds, "
        "the mean and standard deviation over seeds."
    )
    columns = error_columns(study.unit, len(study.first.users))
    return _statistics_table(study, f"Test {study.unit.name}", note, columns)


def assessment_tables(study: Study) -> list[Table]:
    """A table for each attack, and one for fairness between groups."""
    summaries = [summary for runs in study.summaries.values() for summary in runs]
    columns, tables = error_columns(study.unit, len(study.first.users)), []
    for attack in dict.fromkeys(name for it in summaries for name in it.get("attacks", ())):
        title, note = f"Test {study.unit.name} under {attack}", "Every test example is attacked."
        tables.append(_statistics_table(study, title, note, columns, "attacks", attack))
    if any("fairness" in summary for summary in summaries):
        note = (
            "p% is the lowest group's rate of a predicted class over the highest group's, and the "
            "violation is their gap, for the worst class. A constant is perfectly fair, so read "
            "them beside the errors."
        )
        title = "Fairness on test examples"
        tables.append(_statistics_table(study, title, note, FAIRNESS, "fairness"))
    return tables


def differences_table(study: Study) -> Table:
    compared, rows = COMPARED_AMONG_FEW if study.has_few_users else COMPARED, []
    max_seeds = 0
    for name in study.runs:
        against = study.baseline_for(name)
        pairs = study.pairs(name, against)
        if name != study.baseline and pairs:
            cells = []
            for key in compared:
                before, after = np.array([[run.summary[key] for run in it] for it in pairs]).T
                cells.append(_cell(paired_difference(before, after), len(pairs), study.unit))
            changes = np.concatenate([ours.errors - base.errors for base, ours in pairs])
            shares = f"{(changes < 0).mean():.0%} / {(changes > 0).mean():.0%}"
            label = name if against == study.baseline else f"{name} (from {against})"
            rows.append([label, str(len(pairs)), *cells, shares])
            max_seeds = max(max_seeds, len(pairs))
    note = "Negative is better. One seed cannot tell a difference from luck: run three or more."
    if max_seeds > 1:
        note = (
            "Negative is better. Brackets hold paired 95% confidence intervals, by Student's t "
            "over seeds, not corrected for the number of comparisons; a difference whose interval "
            "includes zero is within noise. A row with one seed has no interval."
        )
    head = ["strategy", "seeds", *compared.values(), "users better / worse"]
    return Table(f"Difference from {study.baseline}", note + _constant_note(study), head, rows)


def worst_users(study: Study) -> list[int]:
    """Return the positions of the baseline's worst-served test users, in its first seed."""
    return np.argsort(-study.first.errors, kind="stable")[:WORST_USERS].tolist()


def worst_users_table(study: Study) -> Table:
    first, worst = study.first, worst_users(study)
    rows = [["examples", *(f"{size:,}" for size in first.sizes[worst])]]
    for name in study.runs:
        for base, run in study.pairs(name):
            if base is first:
                rows.append([name, *(study.unit(error) for error in run.errors[worst])])
    if by_site := (first.summary.get("constant") or {}).get("errors"):
        rows.append([CONSTANT, *(study.unit(by_site[user]) for user in first.users[worst])])
    note = f"The test users whom {study.baseline} serves worst in seed {first.summary['seed']}."
    title = f"The worst-served users: {study.unit.name}"
    return Table(title, note + _constant_note(study), ["user", *first.users[worst].tolist()], rows)


def _statistics_table(study: Study, title: str, note: str, columns: Columns, *place: str) -> Table:
    rows = statistics_rows(study.summaries, columns, *place)
    head = ["strategy", "seeds", *(heading for heading, _ in columns.values())]
    return Table(title, note, head, [[name, str(seeds), *cells] for name, seeds, cells in rows])


def _constant_note(study: Study) -> str:
    found = constants({study.baseline: study.summaries[study.baseline]})
    if not found:
        return ""
    mean = np.mean([it["mean_error"] for it in found[CONSTANT]])
    return f" Over all test users, a {CONSTANT}'s {study.unit.name} is {study.unit(mean)}."


def _cell(difference: Difference, seeds: int, unit: Unit) -> str:
    estimate = unit(difference.estimate, "+")
    if difference.interval is None:
        return estimate if seeds == 1 else f"{estimate} (too few seeds to tell)"
    low, high = difference.interval
    text = f"{estimate} [{unit(low, '+')}, {unit(high, '+')}]"
    return text if difference.is_real else f"{text} within noise"


def _as_markdown(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_|$~@]|^=|(?<=\])[(\[]|:(?=//)", lambda found: "\\" + found[0], text)


def _as_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
