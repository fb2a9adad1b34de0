"""Three solvers on min max xy with noisy gradients, and two inner ascents on a hard problem."""

import argparse
import itertools

import numpy as np
import torch
from matplotlib.figure import Figure

from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.minmax import Game, extragradient, gda, project_box, regularized_ascent
from fedrobust.report.tables import Table

NOISE, STEP, COPIES = 0.3, 0.3, 500
GDA_STEPS, STEPS_DRAWN = 100, 400
CONDITION, TOLERANCE = 1e4, 1e-6


def noisy_bilinear(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Independent copies of xy, whose gradients each get Gaussian noise."""
    return (x * y + NOISE * (torch.randn_like(x) * x + torch.randn_like(y) * y)).sum()


def gradients_needed(accelerated: bool) -> int:
    """Maximise a concave quadratic over a box until the Nash gap is within the tolerance."""
    curvatures = torch.logspace(-np.log10(CONDITION), 0, 50, dtype=torch.float64)
    peak = torch.linspace(-0.9, 1.5, 50, dtype=torch.float64)
    game = Game(lambda _, y: -(curvatures * (y - peak) ** 2).sum() / 2, project_y=project_box)
    for steps in np.geomspace(100, 1e6, 54).astype(int).tolist():
        y = regularized_ascent(
            lambda y: curvatures.numpy() * (peak.numpy() - y),
            np.zeros(50),
            project=project_box,
            regularization=0,
            step_size=1,
            steps=steps,
            accelerated=accelerated,
        )
        if game.nash_gap(torch.zeros(1), torch.from_numpy(y)) <= TOLERANCE:
            break
    return steps


def experiment(flags: argparse.Namespace) -> Findings:
    torch.manual_seed(0)
    steps, game, ones = 200_000 if flags.full else 20_000, Game(noisy_bilinear), torch.ones(COPIES)
    solvers = {
        "descent-ascent": itertools.islice(gda(game, ones, ones, STEP), GDA_STEPS),
        "extragradient": extragradient(game, ones, ones, STEP),
        "double stepsize": extragradient(game, ones, ones, STEP, lambda t: 5 / (t + 20)),
    }
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    *planes, rates = figure.subplots(1, 4)
    errors = {}
    for index, (plane, (name, iterates)) in enumerate(zip(planes, solvers.items(), strict=True)):
        rows = [
            (x[0].item(), y[0].item(), (x**2 + y**2).mean().item())
            for x, y in itertools.islice(iterates, steps)
        ]
        across, up, errors[name] = np.array([(1, 1, 2), *rows]).T
        plane.plot(across[:STEPS_DRAWN], up[:STEPS_DRAWN], color=f"C{index}", linewidth=0.9)
        plane.plot(0, 0, "k+")
        plane.set(title=name, xlim=(-3, 3), ylim=(-3, 3), xlabel="x", ylabel="y", aspect=1)
        rates.loglog(np.arange(1, len(rows) + 1), errors[name][1:], label=name)
    stall = 2 * NOISE**2 * (1 + STEP**2) / (1 - STEP**2)
    rates.axhline(stall, color="0.3", linestyle=":")
    rates.set(xlabel="step", ylabel="mean squared distance from the solution")
    rates.legend(frameon=False)

    late = np.geomspace(steps / 20, steps, 200).astype(int)
    slope = np.polyfit(np.log(late), np.log(errors["double stepsize"][late]), 1)[0]
    growth = errors["descent-ascent"][-1] / errors["descent-ascent"][-2]
    rows_of_theory = [
        [
            "descent-ascent: growth of the squared error a step",
            f"{growth:.3f}",
            f"{1 + STEP**2:.3f}",
        ],
        [
            "extragradient: where it stalls",
            f"{errors['extragradient'][late].mean():.4f}",
            f"{stall:.4f}",
        ],
        ["double stepsize: log-log slope", f"{slope:.2f}", "-1"],
    ]
    note = f"Means over {COPIES} copies, with noise {NOISE} and step {STEP}, for {steps:,} steps."
    counts = [[name, f"{gradients_needed(name != 'plain'):,}"] for name in ("plain", "accelerated")]
    about = f"To a Nash gap of {TOLERANCE:g} at condition number {CONDITION:,.0f}, within 20%."
    return Findings(
        figure,
        [
            Table("Noisy xy", note, ["", "ours", "theory"], rows_of_theory),
            Table("The inner ascent", about, ["ascent", "gradients"], counts),
        ],
    )


if __name__ == "__main__":
    run_script("extragradient", script_parser(__doc__, "ten times the steps"), experiment)
