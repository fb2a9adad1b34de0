"""What the scripts that compare rules on a workload share: the rules, the table and the picture."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from fedrobust._util.arrays import Arrays
from fedrobust.cli.script import Findings, count, script_parser
from fedrobust.errors import FedrobustError
from fedrobust.report.differences import paired_difference
from fedrobust.report.tables import Table
from fedrobust.results.result import Outcome
from fedrobust.results.units import PERCENT, Unit

BASELINE = "FedAvg"
RULES = {BASELINE: "fedavg", "equal weights": "fedavg:weighting=equal", "min-max": "minmax"}
RULES_AND_CONSTANT = RULES | {"constant": "constant"}

# By method: for each seed, the test users' columns.
Scores = dict[str, list[Arrays]]


def parser_for(about: str | None, full: str, data: str) -> argparse.ArgumentParser:
    parser = script_parser(about, full, data)
    parser.add_argument("--seeds", type=count, default=1, metavar="N", help="(default: 1)")
    parser.add_argument("--rounds", type=count, metavar="N")
    return parser


def chosen(
    flags: argparse.Namespace, quick: dict[str, Any], full: dict[str, Any]
) -> dict[str, Any]:
    """Return the keywords of `sweep` that the flags of `parser_for` ask for."""
    settings = full if flags.full else quick
    return settings | {"rounds": flags.rounds or settings["rounds"], "seeds": range(flags.seeds)}


def scores_of(*outcomes: Outcome) -> Scores:
    scores: Scores = {}
    for results, failures in outcomes:
        if failures:  # the seeds would no longer pair up
            first = failures[0]
            raise FedrobustError(f"{first.strategy}, seed {first.seed}: {first.error}")
        for result in results:
            tested = result.users["split"] == "test"
            columns = {name: column[tested] for name, column in result.users.items()}
            scores.setdefault(result.summary["strategy"], []).append(columns)
    return scores


def gap(by_seed: Mapping[str, ArrayLike], name: str) -> str:
    """Give a method's share less the baseline's, with a 95% interval if the seeds allow one."""
    if name == BASELINE:
        return ""
    estimate, interval = paired_difference(by_seed[BASELINE], by_seed[name])
    within = f" ({PERCENT(interval[0], '+')} to {PERCENT(interval[1], '+')})" if interval else ""
    return PERCENT(estimate, "+") + within


def compared(
    scores: Scores, user: str, note: str, means: Mapping[str, Unit] | None = None
) -> Findings:
    """Tabulate and draw the users' errors. `means` names other metrics whose mean to show."""
    means = means or {}
    tails = {
        name: [float(np.percentile(run["error"], 90)) for run in runs]
        for name, runs in scores.items()
    }
    rows = [
        [
            name,
            PERCENT.spread([run["error"].mean() for run in runs]),
            PERCENT.spread(tails[name]),
            gap(tails, name),
            *(unit.spread([np.nanmean(run[key]) for run in runs]) for key, unit in means.items()),
        ]
        for name, runs in scores.items()
    ]
    head = ["method", "mean", "p90", f"p90 less {BASELINE}'s", *(it.name for it in means.values())]
    seeds = len(scores[BASELINE])
    noise = (
        f"Over {seeds} seeds: ± is the standard deviation, and brackets hold a 95% interval."
        if seeds > 1
        else "One seed cannot tell a small gap from noise; --seeds 3 gives intervals."
    )
    errors = {name: np.concatenate([run["error"] for run in it]) for name, it in scores.items()}
    table = Table(f"Test error of each {user}, in %", f"{note} {noise}", head, rows)
    return Findings(_distributions(errors, user), [table])


def _distributions(errors: Mapping[str, NDArray[np.float64]], user: str) -> Figure:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    panel = figure.subplots()
    for name, values in errors.items():
        panel.ecdf(100 * values, label=name, linestyle="-" if name in RULES else ":")
    panel.set(xlabel="test error in %", ylabel=f"share of {user}s with at most this error")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
