"""The report's tables as plain text cells, and their export to Markdown and LaTeX."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust.report.differences import paired_difference
from fedrobust.report.study import Record, Study
from fedrobust.results.measures import ERROR, Measure, Summary, defined_mean, measure_of
from fedrobust.results.notes import (
    no_better_than_constant,
    personal_note,
    privacy_note,
    undefined_note,
)
from fedrobust.results.rows import (
    CONSTANT,
    HEADINGS,
    SHARED,
    Statistics,
    attacks_of,
    constants,
    corruption_rows,
    fairness_rows,
    group_rows,
    is_constant,
    shared_name,
    site_rows,
    statistics_rows,
)
from fedrobust.results.units import UNDEFINED, Unit

WORST_USERS = 8
_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$",
    "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " ",
    "ε": r"$\varepsilon$", "δ": r"$\delta$",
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
    if undefined := undefined_note(study.summaries, study.leading):
        lines.append(undefined)
    for name, summaries in study.summaries.items():
        if caveat := next((it["caveat"] for it in summaries if "caveat" in it), None):
            lines.append(f"{name}: {caveat}")
    if privacy := privacy_note(study.summaries):
        lines.append(privacy)
    return lines


def leading_tables(study: Study) -> list[Table]:
    """The tables above the figures."""
    leading, *others = study.measures
    tables = [sites_table(study, leading)] if study.has_few_users else []
    tables += [metric_table(study, leading), differences_table(study)]
    tables += [groups_table(study), corruption_table(study)]
    tables += [(sites_table if study.has_few_users else metric_table)(study, it) for it in others]
    return [table for table in [*tables, *assessment_tables(study)] if table.rows]


def sites_table(study: Study, measure: Measure) -> Table:
    values = {
        name: [dict(zip(run.users.tolist(), run.values[measure.name], strict=True)) for run in runs]
        for strategy, own in study.runs.items()
        for name, runs in _models(strategy, list(own.values())).items()
    }
    note = "With several seeds, the mean and standard deviation over those that tested the site."
    head, sites, totals = site_rows(study.summaries, values, measure)
    title = f"Test {measure.unit.name} at each site"
    return Table(title, note + _reading_note(study, measure), head, sites + totals)


def metric_table(study: Study, measure: Measure) -> Table:
    note = (
        f"Over {len(study.first.users):,} test users, each counting once. With several seeds, "
        "the mean and standard deviation over seeds."
    )
    found = statistics_rows(study.summaries, measure, len(study.first.users))
    return _table(f"Test {measure.unit.name}", note + _reading_note(study, measure), found)


def groups_table(study: Study) -> Table:
    head, groups, totals = group_rows(study.summaries, study.leading)
    note = (
        "The mean over a group's test users, each counting once. Groups are ranked by their mean "
        "over the strategies, with the worst last. A strategy's worst group is found seed by seed, "
        "among all groups."
    )
    note += _reading_note(study, study.leading)
    return Table(f"Test {study.unit.name} by group", note, head, groups + totals if groups else [])


def corruption_table(study: Study) -> Table:
    note = (
        "Their share of the training users, and of the weight that the rule gave out over all "
        "rounds, before any clipping or robust mean. The latter is undefined for a strategy that "
        "does not tell its weights. Strategies that are not listed had no corrupt users, and test "
        "examples are always clean."
    )
    return _table("Corrupt training users", note, corruption_rows(study.summaries))


def assessment_tables(study: Study) -> list[Table]:
    """A table for each attack, and one for fairness between groups."""
    summaries = [summary for runs in study.summaries.values() for summary in runs]
    error, tables = measure_of([study.first.summary], ERROR), []
    for attack in attacks_of(summaries):
        title, note = f"Test {error.unit.name} under {attack}", "Every test example is attacked."
        found = statistics_rows(study.summaries, error, len(study.first.users), "attacks", attack)
        tables.append(_table(title, note, found))
    if any("fairness" in summary for summary in summaries):
        note = (
            "p% is the lowest group's rate of a predicted class over the highest group's, and the "
            "violation is their gap, for the worst class. A constant is perfectly fair, so read "
            "them beside the errors."
        )
        tables.append(_table("Fairness on test examples", note, fairness_rows(study.summaries)))
    return tables


def differences_table(study: Study) -> Table:
    measure, rows, max_seeds = study.leading, [], 0
    compared = {key: HEADINGS[key] for key in ("mean", measure.tail, "worst_decile")}
    if study.has_few_users:
        compared = {"mean": "mean", "worst": "worst site"}
    for name in study.runs:
        against = study.baseline_for(name)
        pairs = study.pairs(name, against)
        if not pairs:
            continue
        for model, runs in _models(name, [ours for _, ours in pairs]).items():
            if model == study.baseline:
                continue
            paired = [(base, ours) for (base, _), ours in zip(pairs, runs, strict=True)]
            label = model if against == study.baseline else f"{model} (from {against})"
            rows.append([label, str(len(pairs)), *_differences(study, paired, compared)])
            max_seeds = max(max_seeds, len(pairs))
    note = "One seed cannot tell a difference from luck: run three or more."
    if max_seeds > 1:
        note = (
            "Brackets hold paired 95% confidence intervals, by Student's t over seeds, not "
            "corrected for the number of comparisons; a difference whose interval includes zero "
            "is within noise. A row with one seed has no interval."
        )
    note = f"{'Positive' if measure.higher_is_better else 'Negative'} is better. {note}"
    title = f"Difference from {study.baseline}"
    if len(study.measures) > 1:
        title += f": {study.unit.name}"
    head = ["strategy", "seeds", *compared.values(), "users better / worse"]
    return Table(title, note + _constant_note(study) + _personal_note(study), head, rows)


def worst_users(study: Study) -> list[int]:
    """Return the positions of the baseline's worst-served test users, in its first seed."""
    return study.leading.worst_first(study.scores(study.first))[:WORST_USERS].tolist()


def worst_users_table(study: Study) -> Table | None:
    first, worst = study.first, worst_users(study)
    if not worst:
        return None
    rows = [["examples", *(f"{size:,}" for size in first.sizes[worst])]]
    for name in study.runs:
        for base, run in study.pairs(name):
            if base is first:
                for model, (scored,) in _models(name, [run]).items():
                    rows.append([model, *(study.unit(it) for it in study.scores(scored)[worst])])
    if _constant_scores(study) and (
        by_site := study.leading.of_constant(first.summary["constant"])
    ):
        rows.append([CONSTANT, *(study.unit(by_site[user]) for user in first.users[worst])])
    note = f"The test users whom {study.baseline} serves worst in seed {first.summary['seed']}."
    title = f"The worst-served users: {study.unit.name}"
    return Table(title, note + _constant_note(study), ["user", *first.users[worst].tolist()], rows)


def _models(name: str, runs: list[Record]) -> dict[str, list[Record]]:
    """Return a strategy's runs, and its shared model's too if those have personal models."""
    if SHARED not in runs[0].summary:
        return {name: runs}
    return {name: runs, shared_name(name): [run.shared for run in runs]}


def _differences(
    study: Study, pairs: list[tuple[Record, Record]], keys: Iterable[str]
) -> list[str]:
    """Give a cell for each statistic, and one for the users who are better and worse off."""
    cells = [
        _cell(np.array([study.statistic(it, key) for it in pairs]), study.unit) for key in keys
    ]
    before, after = study.leading.sign * study.paired_scores(pairs)
    if not len(before):
        return [*cells, UNDEFINED]
    return [*cells, f"{(after < before).mean():.0%} / {(after > before).mean():.0%}"]


def _table(title: str, note: str, found: Statistics) -> Table:
    rows = [[name, str(seeds), *cells] for name, seeds, cells in found.rows]
    return Table(title, note, ["strategy", "seeds", *found.headings], rows)


def _reading_note(study: Study, measure: Measure) -> str:
    note = ""
    if measure.name != ERROR:
        note = f" {'Higher' if measure.higher_is_better else 'Lower'} is better."
    if undefined_note(study.summaries, measure):
        note += " Users for whom it is undefined are counted, and left out of the statistics."
    return note + _personal_note(study)


def _personal_note(study: Study) -> str:
    note = personal_note(study.summaries)
    return f" {note}." if note else ""


def _constant_scores(study: Study) -> list[Summary]:
    """Those beside the baseline's runs, unless the constant is one of the strategies."""
    runs = {
        name: summaries
        for name, summaries in study.summaries.items()
        if name == study.baseline or is_constant(summaries[0])
    }
    return constants(runs).get(CONSTANT, []) if study.first.summary.get("constant") else []


def _constant_note(study: Study) -> str:
    found = [it for it in map(study.leading.statistics, _constant_scores(study)) if it]
    if not found:
        return ""
    mean = defined_mean(it["mean"] for it in found)
    return f" Over all test users, a {CONSTANT}'s {study.unit.name} is {study.unit(mean)}."


def _cell(pairs: NDArray[np.float64], unit: Unit) -> str:
    """`pairs` has the baseline's statistic and this strategy's, in a row for each seed."""
    defined = pairs[~np.isnan(pairs).any(axis=1)]
    if not len(defined):
        return UNDEFINED
    if np.isinf(defined).any():
        return "not finite"
    difference = paired_difference(*defined.T)
    estimate = unit(difference.estimate, "+")
    if len(defined) < len(pairs):
        estimate += f" (in {len(defined)} of {len(pairs)})"
    if difference.interval is None:
        return estimate if len(pairs) == 1 else f"{estimate} (too few seeds to tell)"
    low, high = difference.interval
    text = f"{estimate} [{unit(low, '+')}, {unit(high, '+')}]"
    return text if difference.is_real else f"{text} within noise"


def _as_markdown(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_|$~@]|^=|(?<=\])[(\[]|:(?=//)", lambda found: "\\" + found[0], text)


def _as_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
