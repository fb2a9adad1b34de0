"""The cells of the tables that the terminal and the report share."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import ROUND_CEILING, Context
from typing import NamedTuple, Protocol

import numpy as np

from fedrobust._util.arrays import Arrays
from fedrobust.data.columns import TEST
from fedrobust.metrics.summary import defined_statistics
from fedrobust.results.measures import STATISTICS, Measure, Summary, defined_mean, measures_of
from fedrobust.results.units import PERCENT, UNDEFINED, Unit
from fedrobust.settings import FEW_USERS, SHARED_SETTINGS

HEADINGS = dict(zip(STATISTICS, ("mean", "p10", "p90", "worst 10%"), strict=True))
CONSTANT = "constant prediction"
FAIRNESS = {
    "p_percent": ("p%", Unit("", 1, ".1f")),
    "parity_violation": ("parity violation", Unit("", 1, ".3f")),
}
_FAIRNESS_OF_A_CONSTANT = {"p_percent": 100.0, "parity_violation": 0.0}
WORST_GROUPS = 20
# Where a run with personal models keeps the shared model's scores.
SHARED = "global"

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
    """Sites or groups by strategies, and then rows that sum them up."""

    head: list[str]
    rows: list[list[str]]
    totals: list[list[str]]


def shown_name(name: str, summaries: Iterable[Summary]) -> str:
    """Put a private strategy's guarantee beside its name. It holds for each of these runs."""
    spent = [summary["privacy"] for summary in summaries if "privacy" in summary]
    if not spent:
        return name
    epsilon, delta = (_rounded_up(max(it[key] for it in spent)) for key in ("epsilon", "delta"))
    return f"{name} (ε={epsilon}, δ={delta})"


def shared_name(name: str) -> str:
    return f"{name}, shared model"


def shared_column(metric: str) -> str:
    return f"{SHARED}_{metric}"


def by_strategy(summaries: Iterable[Summary]) -> dict[str, list[Summary]]:
    """The keys are the names that tables show."""
    runs = defaultdict(list)
    for summary in summaries:
        runs[summary["strategy"]].append(summary)
    return {shown_name(name, own): own for name, own in runs.items()}


def values_by_strategy(results: Iterable[Finished], metric: str) -> ByUser:
    """A strategy with personal models is followed by its shared model."""
    runs, found = defaultdict(list), {}
    for result in results:
        runs[result.summary["strategy"]].append(result)
    for strategy, own in runs.items():
        name = shown_name(strategy, (it.summary for it in own))
        found[name] = [_by_test_user(it.users, metric) for it in own]
        if SHARED in own[0].summary:
            found[shared_name(name)] = [
                _by_test_user(it.users, shared_column(metric)) for it in own
            ]
    return found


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
    if found.get(UNDEFINED):
        text += f", {UNDEFINED} for {found[UNDEFINED]:,}"
    return shown_name(text, [summary])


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
                _, seeds = splits.setdefault(split, (name, {}))
                # A corrupt run's constant may have been fitted to wrong labels.
                if summary["seed"] not in seeds or "corrupt" not in summary:
                    seeds[summary["seed"]] = summary["constant"]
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
    for name, summaries, constant in _all_scores(runs):
        unmoved = constant and place[:1] == ("attacks",)  # no attack moves a constant
        each = map(measure.statistics, summaries if unmoved else parts_at(place, summaries))
        if seeds := [it for it in each if it]:
            found[name] = seeds
    keys = ("mean", "worst_decile") if users < FEW_USERS else STATISTICS
    table = Statistics([HEADINGS[key] for key in keys], [])
    has_undefined = any(it.get(UNDEFINED) for seeds in found.values() for it in seeds)
    for name, seeds in found.items():
        cells = [measure.unit.spread([it[key] for it in seeds]) for key in keys]
        if has_undefined:
            cells.append(count_text([it.get(UNDEFINED, 0) for it in seeds]))
        table.rows.append((name, len(seeds), cells))
    if has_undefined:
        table.headings.append(UNDEFINED)
    return table


def fairness_rows(runs: Runs) -> Statistics:
    table = Statistics([heading for heading, _ in FAIRNESS.values()], [])
    for name, summaries, constant in _all_scores(runs):
        seeds = (
            [_FAIRNESS_OF_A_CONSTANT] * len(summaries)
            if constant
            else parts_at(["fairness"], summaries)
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
    sites = dict.fromkeys(site for seeds in columns.values() for run in seeds for site in run)
    rows = [[site, *_cells_for(site, columns, unit)] for site in sites]
    arrays = [[np.array(list(run.values())) for run in seeds] for seeds in columns.values()]
    overall = [[defined_statistics(run, measure.higher_is_better) for run in it] for it in arrays]
    totals = [
        [key, *(unit.spread([run[key] for run in seeds]) for seeds in overall)]
        for key in ("mean", "worst")
    ]
    undefined = [[int(np.isnan(run).sum()) for run in seeds] for seeds in arrays]
    if any(map(any, undefined)):
        totals.append([UNDEFINED, *map(count_text, undefined)])
    return Sites(["site", *columns], rows, totals)


def group_rows(runs: Runs, measure: Measure) -> Sites:
    """Give groups' means, with the worst last, and then each strategy's own worst group.

    Groups are ranked by their mean over the strategies. A cell covers the seeds that tested it.
    """
    columns: dict[str, list[dict[str, float]]] = {}
    users: dict[str, list[float]] = defaultdict(list)
    for name, summaries, _ in _all_scores(runs):
        for groups in parts_at(["groups"], summaries):
            found = {group: measure.statistics({"metrics": it}) for group, it in groups.items()}
            columns.setdefault(name, []).append({group: it["mean"] for group, it in found.items()})
            for group, statistics in found.items():
                users[group].append(statistics["users"])

    def badness(group: str) -> float:
        means = (run.get(group, math.nan) for name in runs for run in columns.get(name, ()))
        mean = defined_mean(measure.sign * it for it in means)
        return -math.inf if math.isnan(mean) else mean

    rows = [
        [group, count_text(users[group]), *_cells_for(group, columns, measure.unit)]
        for group in sorted(users, key=badness)[-WORST_GROUPS:]
    ]
    worst = [_worst_group(seeds, measure) for seeds in columns.values()]
    totals = [
        ["worst group", "", *(mean for mean, _ in worst)],
        ["which is", "", *(name for _, name in worst)],
    ]
    heading = "group" if len(rows) == len(users) else f"worst {len(rows)} of {len(users):,} groups"
    return Sites([heading, "users", *columns], rows, totals)


def corruption_rows(runs: Runs) -> Statistics:
    """Give a row for each strategy that has corrupt users."""
    table = Statistics(["corruption", "users", "% of users", "% of weight"], [])
    for name, summaries in runs.items():
        if seeds := parts_at(["corrupt"], summaries):
            shares = (
                PERCENT.spread([math.nan if it[key] is None else it[key] for it in seeds])
                for key in ("share_of_users", "share_of_weight")
            )
            kind, users = (
                summaries[0]["settings"]["corrupt"],
                count_text([it["users"] for it in seeds]),
            )
            table.rows.append((name, len(seeds), [kind, users, *shares]))
    return table


def _all_scores(runs: Runs) -> list[tuple[str, Sequence[Summary], bool]]:
    """Each row's name and scores, and whether they are those of a constant."""
    found = []
    for name, summaries in runs.items():
        found.append((name, summaries, is_constant(summaries[0])))
        if shared := parts_at([SHARED], summaries):
            found.append((shared_name(name), shared, False))
    return found + [(name, scores, True) for name, scores in constants(runs).items()]


def _by_test_user(users: Arrays, column: str) -> dict[str, float]:
    tested = users["split"] == TEST
    return dict(zip(map(str, users["user"][tested]), users[column][tested], strict=True))


def _cells_for(key: str, columns: ByUser, unit: Unit) -> list[str]:
    found = ([run[key] for run in seeds if key in run] for seeds in columns.values())
    return [unit.spread(it) if it else "" for it in found]


def _worst_group(seeds: Sequence[Mapping[str, float]], measure: Measure) -> tuple[str, str]:
    """Return the mean of each seed's worst group, and the group that is most often the worst."""
    means, names = [], Counter[str]()
    for run in seeds:
        defined = {group: mean for group, mean in run.items() if not math.isnan(mean)}
        if not defined:
            means.append(math.nan)
            continue
        worst = (min if measure.higher_is_better else max)(defined, key=defined.__getitem__)
        means.append(defined[worst])
        names[worst] += 1
    if not names:
        return UNDEFINED, ""
    name, times = names.most_common(1)[0]
    often = "" if times == len(seeds) else f" (in {times} of {len(seeds)})"
    return measure.unit.spread(means), name + often


def _rounded_up(value: float) -> str:
    """To three digits."""
    return f"{float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(str(value))):g}"


def count_text(counts: Sequence[float]) -> str:
    least, most = min(counts), max(counts)
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"


def parts_at(place: Sequence[str], summaries: Sequence[Summary]) -> Sequence[Summary]:
    for key in place:
        summaries = [summary[key] for summary in summaries if key in summary]
    return summaries
