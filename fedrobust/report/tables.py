"""The report's tables as plain text cells, and their export to Markdown and LaTeX."""

import math
import re
from typing import NamedTuple

import numpy as np

from fedrobust.report.differences import FEWEST_USERS_RESAMPLED, Difference, paired_differences
from fedrobust.report.study import Study
from fedrobust.results.statistics import HEADINGS, Unit

WORST_USERS = 8
COMPARED = ["mean_error", "p90_error", "worst_decile_error"]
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


def errors_table(study: Study) -> Table:
    rows = [
        [name, str(len(runs)), *(study.unit.spread(study.values(name, key)) for key in HEADINGS)]
        for name, runs in study.runs.items()
    ]
    note = (
        f"Over {len(study.first.users):,} test users, each counting once. With several seeds, "
        "the mean and standard deviation over seeds."
    )
    return Table(f"Test {study.unit.name}", note, ["strategy", "seeds", *HEADINGS.values()], rows)


def differences_table(study: Study) -> Table:
    rows = []
    for name in study.runs:
        against = study.baseline_for(name)
        if name != study.baseline and (pairs := study.pairs(name, against)):
            changes = np.concatenate([ours.errors - base.errors for base, ours in pairs])
            cells = (_interval(it, study.unit) for it in paired_differences(pairs, COMPARED))
            shares = f"{(changes < 0).mean():.0%} / {(changes > 0).mean():.0%}"
            label = name + f" (from {against})" * (against != study.baseline)
            rows.append([label, str(len(pairs)), *cells, shares])
    note = (
        "Negative is better. Brackets hold paired 95% confidence intervals, not corrected for the "
        "number of comparisons; a difference whose interval includes zero is within noise. With "
        "several seeds they are Student's t over seeds. With one, they come from resampling test "
        f"users, at least {FEWEST_USERS_RESAMPLED}, and leave out the luck of training: run more "
        "seeds before you rely on them."
    )
    head = ["strategy", "seeds", *(HEADINGS[key] for key in COMPARED), "users better / worse"]
    return Table(f"Difference from {study.baseline}", note, head, rows)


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
    note = f"The test users whom {study.baseline} serves worst in seed {first.summary['seed']}."
    return Table(
        f"The worst-served users: {study.unit.name}",
        note,
        ["user", *first.users[worst].tolist()],
        rows,
    )


def _interval(difference: Difference, unit: Unit) -> str:
    estimate, low, high = (unit(value, "+") for value in difference)
    if math.isinf(difference.high):
        return f"{estimate} (too few users to tell)"
    return f"{estimate} [{low}, {high}]" + " within noise" * difference.is_noise


def _as_markdown(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_|$~@]|^=|(?<=\])[(\[]|:(?=//)", lambda found: "\\" + found[0], text)


def _as_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
