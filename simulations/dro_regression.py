"""KL-regularised robust regression against least squares, on a majority and a minority."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import logsumexp

import fedrobust as fr
from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.report.tables import Table

Array = NDArray[np.float64]
FEATURES, MINORITY_SHARE, MINORITY_SHIFT, NOISE = 5, 0.1, 4.0, 0.5
TILTS = {"least squares": 0.0, "KL-DRO, tilt 0.1": 0.1, "KL-DRO, tilt 0.5": 0.5}


def draw(count: int, random: np.random.Generator) -> tuple[Array, Array, NDArray[np.bool_]]:
    """One linear model, whose noise has another mean in the minority."""
    x = np.c_[random.normal(size=(count, FEATURES)), np.ones(count)]
    minority = random.random(count) < MINORITY_SHARE
    return x, x.sum(axis=1) + random.normal(MINORITY_SHIFT * minority, NOISE), minority


def fit(x: Array, y: Array, tilt: float) -> Array:
    """Minimise `log(mean(exp(tilt * squared errors))) / tilt`, treating each example as a user."""

    def value_and_gradient(coefficients: Array) -> tuple[float, Array]:
        residuals = x @ coefficients - y
        cohort = fr.Cohort(np.arange(len(y)), np.ones(len(y), np.int64), residuals**2, round=1)
        value = (
            logsumexp(tilt * cohort.losses, b=1 / len(y)) / tilt if tilt else cohort.losses.mean()
        )
        return float(value), 2 * (fr.Tilted(tilt).weights(cohort) * residuals) @ x

    return minimize(value_and_gradient, np.zeros(x.shape[1]), jac=True, tol=1e-9).x


def experiment(flags: argparse.Namespace) -> Findings:
    random, count = np.random.default_rng(0), 100_000 if flags.full else 2000
    (x, y, _), (new_x, new_y, minority) = draw(count, random), draw(20_000, random)
    figure = Figure(figsize=(8, 5), layout="constrained")
    panels, rows = figure.subplots(len(TILTS), sharex=True, sharey=True), []
    for panel, (name, tilt) in zip(panels, TILTS.items(), strict=True):
        errors = np.abs(new_x @ fit(x, y, tilt) - new_y)
        groups = [errors[~minority], errors[minority]]
        panel.hist(groups, 80, range=(0, 5.5), stacked=True, label=["majority", "minority"])
        panel.set(title=name, ylabel="examples")
        numbers = errors.mean(), groups[0].mean(), groups[1].mean(), np.percentile(errors, 95)
        rows.append([name, *(f"{number:.2f}" for number in numbers)])
    panels[0].legend(frameon=False)
    panels[-1].set_xlabel("absolute residual on new data")
    note = (
        f"{count:,} training examples, {MINORITY_SHARE:.0%} of them in the minority. The talk "
        "shows the histograms drawing together, and publishes no numbers."
    )
    head = ["method", "mean", "majority", "minority", "p95"]
    return Findings(figure, [Table("Absolute residuals", note, head, rows)])


if __name__ == "__main__":
    run_script("dro_regression", script_parser(__doc__, "100,000 examples"), experiment)
