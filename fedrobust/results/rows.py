"""The cells of the tables that the terminal and the report share."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fedrobust._util.arrays import Arrays
from fedrobust.data.federation import TEST
from fedrobust.metrics.summary import TOLERANCE, defined_statistics
from fedrobust.results.measures import STATISTICS, Measure, Summary, measures_of
from fedrobust.results.units import UNDEFINED, Unit
from fedrobust.settings import FEW_USERS, SHARED_SETTINGS

HEADINGS = dict(zip(STATISTICS, ("mean", "p10", "p90", "worst 10%"), strict=True))
CONSTANT = "constant prediction"
FAIRNESS = {
    "p_percent": ("p%", Unit("", 1, ".1f")),
    "parity_violation": ("parity violation", Unit("", 1, ".3f")),
}
_FAIRNESS_OF_A_CONSTANT = {"p_percent": 100.0, "parity_violation": 0.0}

# The summaries of each strategy's runs.
Runs = Mapping[str, Sequence[Summary]]
# Test users' values of one metric, by strategy, run and user id.
ByUser = Mapping[str, Sequence[Mapping[str, float]]]


class Finished(Protocol):
    @property
    def summary(self) -> Summary: ...

    @property
    def users(self) -> Arrays: ...


class Statistics(NamedTuple):
    """A row is a name, its number of seeds, and a cell under each heading."""

    headings: list[str]
    rows: list[tuple[str, int, list[str]]]


class Sites(NamedTuple):
    """Sites by strategies, and then rows that sum them up."""

    head: list[str]
    rows: list[list[str]]
    totals: list[list[str]]


def by_strategy(summaries: Iterable[Summary]) -> dict[str, list[Summary]]:
    runs = defaultdict(list)
    for summary in summaries:
        runs[summary["strategy"]].append(summary)
    return dict(runs)


def values_by_strategy(results: Iterable[Finished], metric: str) -> ByUser:
    found = defaultdict(list)
    for result in results:
        tested = result.users["split"] == TEST
        users, values = result.users["user"][tested], result.users[metric][tested]
        found[result.summary["strategy"]].append(dict(zip(map(str, users), values, strict=True)))
    return dict(found)


def attacks_of(summaries: Iterable[Summary]) -> list[str]:
    return list(dict.fromkeys(name for it in summaries for name in it.get("attacks", ())))


def is_baseline(summary: Summary) -> bool:
    """Whether the run is one of those that are not federated."""
    return bool(re.match(r"(local|central|constant)\b", summary["aggregator"]))


def is_constant(summary: Summary) -> bool:
    return bool(re.match(r"constant\b", summary["aggregator"]))


def headline(summary: Summary) -> str:
    """The leading metric's mean and tail, in a few words."""
    measure = measures_of([summary])[0]
    found, style = measure.statistics(summary), ".2%" if measure.unit.scale == 100 else ".4g"
    if math.isnan(found["mean"]):
        return f"{measure.name} {UNDEFINED}"
    mean, tail = found["mean"], found[measure.tail]
    text = f"mean {measure.name} {mean:{style}}, {measure.tail} {tail:{style}}"
    return f"{text}, {UNDEFINED} for {found[UNDEFINED]:,}" if found.get(UNDEFINED) else text


def constants(runs: Runs) -> dict[str, list[Summary]]:
    """Return the constant prediction's scores, seed by seed, for each way of splitting the data.

    A split on which the constant was run as a strategy has its row already, and is left out.
    """
    splits: dict[tuple[object, ...], tuple[str, dict[int, Summary]]] = {}
    shown = set()
    for name, summaries in runs.items():
        for summary in summaries:
            split = tuple(summary["settings"].get(k) for k in SHARED_SETTINGS if k != "seed")
            if is_constant(summary):
                shown.add(split)
            elif summary.get("constant"):
                splits.setdefault(split, (name, {}))[1][summary["seed"]] = summary["constant"]
    return {
        CONSTANT if len(splits) == 1 else f"{CONSTANT} (split as {name})": list(seeds.values())
        for split, (name, seeds) in splits.items()
        if split not in shown
    }


def statistics_rows(runs: Runs, measure: Measure, users: int, *place: str) -> Statistics:
    """Give a row for each strategy, and then for the constant. A few users get no percentiles.

    The statistics are those at `place` in a summary, such as `("attacks", "fgsm")`.
    """
    found = {}
    for name, summaries, constant in _with_constants(runs):
        unmoved = constant and place[:1] == ("attacks",)  # no attack moves a constant
        each = map(measure.statistics, summaries if unmoved else _at(place, summaries))
        if seeds := [it for it in each if it]:
            found[name] = seeds
    keys = ("mean", "worst_decile") if users < FEW_USERS else STATISTICS
    table = Statistics([HEADINGS[key] for key in keys], [])
    has_undefined = any(it.get(UNDEFINED) for seeds in found.values() for it in seeds)
    for name, seeds in found.items():
        cells = [measure.unit.spread([it[key] for it in seeds]) for key in keys]
        if has_undefined:
            cells.append(_count([it.get(UNDEFINED, 0) for it in seeds]))
        table.rows.append((name, len(seeds), cells))
    if has_undefined:
        table.headings.append(UNDEFINED)
    return table


def fairness_rows(runs: Runs) -> Statistics:
    table = Statistics([heading for heading, _ in FAIRNESS.values()], [])
    for name, summaries, constant in _with_constants(runs):
        seeds = (
            [_FAIRNESS_OF_A_CONSTANT] * len(summaries) if constant else _at(["fairness"], summaries)
        )
        if seeds:
            cells = [unit.spread([it[key] for it in seeds]) for key, (_, unit) in FAIRNESS.items()]
            table.rows.append((name, len(seeds), cells))
    return table


def site_rows(runs: Runs, values: ByUser, measure: Measure) -> Sites:
    """A site's cell covers the seeds that tested it."""
    columns, unit = dict(values), measure.unit
    for name, scores in constants(runs).items():
        if by_seed := [it for it in map(measure.of_constant, scores) if it]:
            columns[name] = by_seed
    rows = []
    for site in dict.fromkeys(site for seeds in columns.values() for run in seeds for site in run):
        found = ([run[site] for run in seeds if site in run] for seeds in columns.values())
        rows.append([site, *(unit.spread(it) if it else "" for it in found)])
    arrays = [[np.array(list(run.values())) for run in seeds] for seeds in columns.values()]
    overall = [[defined_statistics(run, measure.higher_is_better) for run in it] for it in arrays]
    totals = [
        [key, *(unit.spread([run[key] for run in seeds]) for seeds in overall)]
        for key in ("mean", "worst")
    ]
    undefined = [[int(np.isnan(run).sum()) for run in seeds] for seeds in arrays]
    if any(map(any, undefined)):
        totals.append([UNDEFINED, *map(_count, undefined)])
    return Sites(["site", *columns], rows, totals)


def undefined_note(runs: Runs, measure: Measure) -> str:
    """Say how many test users have no value, if any."""
    each = [measure.statistics(summary) for summaries in runs.values() for summary in summaries]
    counts = [it.get(UNDEFINED, 0) for it in each]
    if not any(counts):
        return ""
    if not any(it.get("users", 1) for it in each):
        return f"{measure.name} is {UNDEFINED} for every test user"
    return f"{measure.name} is {UNDEFINED} for {_count(counts)} of the test users, who are left out"


def no_better_than_constant(runs: Runs) -> list[str]:
    """Say in a line for each strategy which of its runs do not beat the constant's mean."""
    if not runs:
        return []
    measure = measures_of([summary for summaries in runs.values() for summary in summaries])[0]
    unit, lines = measure.unit, []
    for name, summaries in runs.items():
        pairs = [_with_constant(it, measure) for it in summaries if not is_constant(it)]
        beaten = [
            (ours, theirs)
            for ours, theirs in pairs
            if measure.sign * (ours - theirs) >= -TOLERANCE * abs(theirs)
        ]
        if beaten:
            ours, theirs = np.mean(beaten, axis=0)
            seeds = f" in {len(beaten)} of {len(summaries)} seeds" if len(summaries) > 1 else ""
            lines.append(
                f"{name} is no better than a constant prediction{seeds}: "
                f"its {unit.name} is {unit(ours)}, and the constant's {unit(theirs)}"
            )
    return lines


def _with_constant(summary: Summary, measure: Measure) -> tuple[float, float]:
    """Return the run's mean and the constant's, which is NaN if it was not measured."""
    constant = measure.statistics(summary["constant"]) if summary.get("constant") else {}
    return measure.statistics(summary)["mean"], constant.get("mean", math.nan)


def _with_constants(runs: Runs) -> list[tuple[str, Sequence[Summary], bool]]:
    """Each row's name and scores, and whether they are those of a constant."""
    found = [(name, summaries, is_constant(summaries[0])) for name, summaries in runs.items()]
    return found + [(name, scores, True) for name, scores in constants(runs).items()]


def _count(counts: Sequence[float]) -> str:
    least, most = min(counts), max(counts)
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"


def _at(place: Sequence[str], summaries: Sequence[Summary]) -> Sequence[Summary]:
    for key in place:
        summaries = [summary[key] for summary in summaries if key in summary]
    return summaries
