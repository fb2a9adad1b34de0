"""Federated logistic regression with and without Wasserstein DRO, tested under a shift.

One feature is small but almost perfect, and the other is large and noisy. At test time, the small
one drifts towards the other class.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from torch import nn

import fedrobust as fr
from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.models.loss import Loss
from fedrobust.objectives import Batch, Wasserstein
from fedrobust.report.tables import Table
from fedrobust.results.units import PERCENT

MEANS, SPREADS = np.array([1.5, 0.3]), np.array([1.0, 0.05])
SHIFTS = np.linspace(0, 0.9, 19)
RADII = (0, 0.1, 0.3)


def draw(
    count: int, seed: int, shift: float = 0.0
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    signs = 2 * labels[:, None] - 1
    return signs * (MEANS - [0, shift]) + SPREADS * random.normal(size=(count, 2)), labels


def approach_to_the_limit() -> Table:
    """For the loss a.z, the worst mean within a radius r is the mean plus r |a|."""
    model = nn.Linear(2, 1, bias=False).double()
    model.weight.data = torch.tensor([[3.0, 4.0]], dtype=torch.float64)
    batch = Batch(torch.zeros(1, 2).double(), torch.zeros(1), loss=Loss(lambda outputs, _: outputs))

    def optimum(penalty: float) -> float:
        objective = Wasserstein(radius=0.5, epsilon=penalty, delta=penalty / 10)

        def dual(logarithm: float) -> float:
            return objective.dual(model, batch, float(np.exp(logarithm))).item()

        return minimize_scalar(dual, bounds=(-9, 9)).fun

    rows = [
        [f"{it:g}", f"{it / 10:g}", f"{optimum(it):.4f}", "2.5"]
        for it in (1, 0.1, 0.01, 1e-3, 1e-4)
    ]
    note = "A linear loss with a slope of 5, and a radius of 0.5."
    return Table("The dual's value", note, ["epsilon", "delta", "ours", "unregularised"], rows)


def through_the_origin(features: int, outputs: int) -> nn.Module:
    layer = nn.Linear(features, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def experiment(flags: argparse.Namespace) -> Findings:
    data = fr.Federation.from_arrays(*draw(4000, seed=0), np.arange(4000) // 100)
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    panel, rows = figure.subplots(), []
    for strategy, style in (("fedavg", "-"), ("superquantile", "--")):
        for index, radius in enumerate(RADII):
            result = fr.simulate(
                data,
                through_the_origin,
                strategy,
                objective=f"wasserstein:radius={radius}" if radius else None,
                rounds=1000 if flags.full else 80,
                users_per_round=10,
                batch_size=50,
                lr=2,
                lr_schedule="cosine",
                progress=False,
            )
            tests = (draw(20_000, 1, shift) for shift in SHIFTS)
            errors = np.array([(result.predict(x) != y).mean() for x, y in tests])
            name = f"{strategy}, " + (f"radius {radius}" if radius else "plain")
            panel.plot(SHIFTS, 100 * errors, style, color=f"C{index}", label=name)
            rows.append([name, *(PERCENT(error) for error in errors[::6])])
    panel.set(xlabel="shift", ylabel="test error in %")
    panel.legend(frameon=False)
    head = ["training", *(f"shift {shift:.1f}" for shift in SHIFTS[::6])]
    note = "20 training users with 100 examples each. The talk publishes no numbers."
    return Findings(figure, [Table("Test error in %", note, head, rows), approach_to_the_limit()])


if __name__ == "__main__":
    run_script("wasserstein", script_parser(__doc__, "1,000 rounds"), experiment)
