"""Heart disease in four hospitals, by FLamby's protocol, beside training alone and pooled."""

import argparse
import math
import sys
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import nn

import fedrobust as fr
from fedrobust.cli.comparison import BASELINE, RULES, Scores, gap, scores_of
from fedrobust.cli.script import Findings, count, run_script, script_parser
from fedrobust.report.tables import Table
from fedrobust.results.units import PERCENT

TEST_SHARE = 0.34
# The smallest hospital needs 13 passes for its 100 steps.
FEDERATED: dict[str, Any] = {"rounds": 15, "local_epochs": 13, "max_local_steps": 100}
# In one round, so that Adam keeps its moments throughout.
ALONE: dict[str, Any] = {"rounds": 1, "local_epochs": 50, "local_optimizer": "adam"}
# Means of five seeds on one split, from flamby/results in github.com/owkin/FLamby.
FLAMBY = {
    BASELINE: {"cleveland": 0.731, "hungarian": 0.719, "switzerland": 0.650, "va": 0.640},
    "local": {"cleveland": 0.746, "hungarian": 0.746, "switzerland": 0.725, "va": 0.702},
    "central": {"cleveland": 0.783, "hungarian": 0.764, "switzerland": 0.750, "va": 0.644},
}


def draw_test_rows(data: fr.Federation, seed: int) -> NDArray[np.bool_]:
    """Mark 34% of each hospital's patients, with the ill and the well in proportion."""
    random, is_test = np.random.default_rng(seed), np.zeros(len(data.labels), bool)
    for rows in np.split(np.arange(len(data.labels)), data.offsets[1:-1]):
        by_class = rows[np.lexsort((random.random(len(rows)), data.labels[rows]))]
        tested = math.ceil(TEST_SHARE * len(rows))
        evenly = (np.arange(tested) + random.random()) * len(rows) / tested
        is_test[by_class[evenly.astype(int)]] = True
    return is_test


def standardised(x: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    spread = like.std(axis=0, ddof=1)
    return (x - like.mean(axis=0)) / np.where(spread > 0, spread, 1)


def logistic(features: int) -> nn.Module:
    return nn.Linear(features, 1)


def train(data: fr.Federation, is_test: NDArray[np.bool_], seed: int) -> list[fr.Outcome]:
    hospitals, raw = data.users.repeat(data.sizes), data.features
    own = raw.copy()
    for theirs in hospitals == data.users[:, None]:
        own[theirs] = standardised(raw[theirs], like=raw[theirs & ~is_test])
    # FLamby trains its pooled model on pooled statistics, but tests it as it does the others.
    pooled = np.where(is_test[:, None], own, standardised(raw, like=raw[~is_test]))

    def sweep(x: NDArray[Any], strategies: Any, settings: dict[str, Any]) -> fr.Outcome:
        split = np.where(is_test, "test", "train")
        return fr.sweep(
            fr.Federation.from_arrays(x, data.labels, hospitals, split=split),
            logistic,
            strategies,
            seeds=[seed],
            metrics=["accuracy", "auc"],
            batch_size=4,
            lr=0.001,
            workers=0,
            progress=False,
            **settings,
        )

    return [
        sweep(own, RULES, FEDERATED),
        sweep(own, ["local"], ALONE),
        sweep(pooled, ["central", "constant"], ALONE),
    ]


def by_split(scores: Scores, metric: str) -> dict[str, NDArray[Any]]:
    """Give each method a row for each split, with a column for each hospital."""
    return {name: np.array([run[metric] for run in runs]) for name, runs in scores.items()}


def beside_flamby(accuracy: dict[str, NDArray[Any]], sizes: dict[str, int]) -> Table:
    rows = []
    for name, published in FLAMBY.items():
        for (hospital, size), ours in zip(sizes.items(), accuracy[name].mean(axis=0), strict=True):
            theirs = published[hospital]
            error = math.sqrt(theirs * (1 - theirs) / size)
            verdict = "yes" if abs(ours - theirs) <= 1.96 * error else "NO"
            figures = (f"{100 * it:.1f}" for it in (ours, theirs, error))
            rows.append([f"{name}, {hospital}", str(size), *figures, verdict])
    note = (
        "The sampling error is the binomial standard error of FLamby's one test set; within noise "
        "is within 1.96 of them."
    )
    head = ["method", "test patients", "ours", "FLamby", "sampling error", "within noise"]
    return Table("Accuracy in %, beside FLamby's", note, head, rows)


def picture(accuracy: dict[str, NDArray[Any]], hospitals: list[str]) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panel = figure.subplots()
    for index, (name, runs) in enumerate(accuracy.items()):
        places = np.arange(len(hospitals)) + 0.12 * (index - (len(accuracy) - 1) / 2)
        panel.errorbar(places, 100 * runs.mean(0), 100 * runs.std(0), fmt="o", label=name)
        if name in FLAMBY:
            published = [100 * FLAMBY[name][it] for it in hospitals]
            panel.plot(places, published, "kx", zorder=3, label=None if index else "FLamby's")
    panel.set(xticks=range(len(hospitals)), xticklabels=hospitals, ylabel="test accuracy in %")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def experiment(flags: argparse.Namespace) -> Findings:
    data, splits = fr.load(flags.data), flags.splits or (100 if flags.full else 10)
    hospitals = data.users.tolist()
    if hospitals != list(FLAMBY[BASELINE]):
        raise fr.InputError(f"{flags.data} does not hold the four hospitals of the heart data")
    outcomes = []
    for seed in range(splits):
        print(f"Split {seed + 1} of {splits}", file=sys.stderr)
        outcomes += train(data, draw_test_rows(data, seed), seed)
    scores = scores_of(*outcomes)
    accuracy, auc = by_split(scores, "accuracy"), by_split(scores, "auc")

    worst = {name: runs.min(axis=1) for name, runs in accuracy.items()}
    accuracy_rows = [
        [name, *map(PERCENT.spread, (*runs.T, worst[name])), gap(worst, name)]
        for name, runs in accuracy.items()
    ]
    auc_rows = [[name, *map(PERCENT.spread, runs.T)] for name, runs in auc.items()]
    head, more = ["method", *hospitals], ["worst", f"worst less {BASELINE}'s"]
    note = (
        f"Means and standard deviations over {splits} splits. The 95% intervals in brackets cover "
        "other splits of these patients, not other patients."
    )
    undefined = "It is undefined where a hospital's test patients are all ill."
    sizes = dict(zip(hospitals, scores[BASELINE][0]["examples"], strict=True))
    tables = [
        Table("Test accuracy in %", note, head + more, accuracy_rows),
        Table("Test AUC in %", undefined, head, auc_rows),
        beside_flamby(accuracy, sizes),
    ]
    return Findings(picture(accuracy, hospitals), tables)


if __name__ == "__main__":
    parser = script_parser(__doc__, "100 splits, not 10", "heart")
    parser.add_argument("--splits", type=count, metavar="N")
    run_script("hospitals", parser, experiment)
