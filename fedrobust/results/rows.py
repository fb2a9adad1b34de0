"""The cells of the tables that the terminal and the report share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedrobust.metrics.summary import HEADINGS, TOLERANCE
from fedrobust.results.units import Unit
from fedrobust.settings import FEW_USERS, SHARED_SETTINGS

CONSTANT = "constant prediction"
FAIRNESS = {
    "p_percent": ("p%", Unit("", 1, ".1f")),
    "parity_violation": ("parity violation", Unit("", 1, ".3f")),
}
_FAIRNESS_OF_A_CONSTANT = {"p_percent": 100.0, "parity_violation": 0.0}

Summary = dict[str, Any]
# The summaries of each strategy's runs.
Runs = Mapping[str, Sequence[Summary]]
# Test users' errors by strategy, run and user id.
Errors = Mapping[str, Sequence[Mapping[str, float]]]
# A heading and a unit for each statistic.
Columns = dict[str, tuple[str, Unit]]


def by_strategy(summaries: Iterable[Summary]) -> dict[str, list[Summary]]:
    runs = defaultdict(list)
    for summary in summaries:
        runs[summary["strategy"]].append(summary)
    return dict(runs)


def error_columns(unit: Unit, users: int) -> Columns:
    """Leave out the percentiles of a few users."""
    keys = ("mean_error", "worst_decile_error") if users < FEW_USERS else HEADINGS
    return {key: (HEADINGS[key], unit) for key in keys}


def constants(runs: Runs) -> dict[str, list[Summary]]:
    """Return the constant prediction's scores, seed by seed, for each way of splitting the data."""
    splits: dict[tuple[Any, ...], tuple[str, dict[int, Summary]]] = {}
    for name, summaries in runs.items():
        for summary in summaries:
            if summary.get("constant"):
                split = tuple(summary["settings"].get(k) for k in SHARED_SETTINGS if k != "seed")
                splits.setdefault(split, (name, {}))[1][summary["seed"]] = summary["constant"]
    return {
        CONSTANT if len(splits) == 1 else f"{CONSTANT} (split as {name})": list(seeds.values())
        for name, seeds in splits.values()
    }


def statistics_rows(runs: Runs, columns: Columns, *place: str) -> list[tuple[str, int, list[str]]]:
    """Give a name, a number of seeds and cells, for each strategy and then for the constant.

    The statistics are those at `place` in a summary, such as `("attacks", "fgsm")`.
    """
    found = [(name, _at(place, summaries)) for name, summaries in runs.items()]
    for name, scores in constants(runs).items():
        if place == ("fairness",):
            found.append((name, [_FAIRNESS_OF_A_CONSTANT] * len(scores)))
        else:  # no attack moves a constant
            found.append((name, scores if place[:1] == ("attacks",) else _at(place, scores)))
    rows = []
    for name, seeds in found:
        if seeds:
            cells = [unit.spread([it[key] for it in seeds]) for key, (_, unit) in columns.items()]
            rows.append((name, len(seeds), cells))
    return rows


def site_rows(runs: Runs, errors: Errors, unit: Unit) -> tuple[list[str], list[list[str]]]:
    """Return the head and rows of a table of sites by strategies, with the mean and the worst last.

    A site's cell covers the seeds that tested it.
    """
    columns = list(errors.items())
    for name, scores in constants(runs).items():
        if by_seed := [it["errors"] for it in scores if "errors" in it]:
            columns.append((name, by_seed))
    rows = []
    for site in dict.fromkeys(site for _, seeds in columns for run in seeds for site in run):
        found = ([run[site] for run in seeds if site in run] for _, seeds in columns)
        rows.append([site, *(unit.spread(values) if values else "" for values in found)])
    for label, statistic in (("mean", np.mean), ("worst", np.max)):
        values = ([statistic(list(run.values())) for run in seeds] for _, seeds in columns)
        rows.append([label, *map(unit.spread, values)])
    return ["site", *(name for name, _ in columns)], rows


def no_better_than_constant(runs: Runs) -> list[str]:
    """Say in a line for each strategy which of its runs do not beat the constant's mean error."""
    lines = []
    for name, summaries in runs.items():
        if beaten := [it for it in summaries if _is_beaten(it)]:
            unit = Unit.of(beaten[0])
            ours = np.mean([it["mean_error"] for it in beaten])
            constant = np.mean([it["constant"]["mean_error"] for it in beaten])
            seeds = f" in {len(beaten)} of {len(summaries)} seeds" if len(summaries) > 1 else ""
            lines.append(
                f"{name} is no better than a constant prediction{seeds}: "
                f"its {unit.name} is {unit(ours)}, and the constant's {unit(constant)}"
            )
    return lines


def _is_beaten(summary: Summary) -> bool:
    constant = summary.get("constant")
    return bool(constant and summary["mean_error"] >= constant["mean_error"] * (1 - TOLERANCE))


def _at(place: Sequence[str], summaries: Sequence[Summary]) -> Sequence[Summary]:
    for key in place:
        summaries = [summary[key] for summary in summaries if key in summary]
    return summaries
