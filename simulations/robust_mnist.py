"""Adversarial training on MNIST: the finite maximum against PGD training and TRADES.

The three see the same examples, in the same number of steps. The default is a small budget.
"""

import argparse
import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from fedrobust._util.errors import require_count
from fedrobust._util.terminal import notices
from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.data.named import standard_images
from fedrobust.objectives import Batch, Fgsm, FiniteMax, Pgd, PgdTraining, Trades
from fedrobust.report.tables import Table
from fedrobust.results.units import PERCENT
from fedrobust.runtime.placement import resolve_device

EPSILONS = (0.2, 0.3, 0.4)
BATCH_SIZE = 64
PUBLISHED = {
    "finite maximum": ["98.20", "97.04 / 96.66 / 96.23", "96.00 / 95.17 / 94.22"],
    "PGD training": ["98.58", "96.09 / 94.82 / 89.84", "94.64 / 91.41 / 78.67"],
    "TRADES": ["97.21", "96.19 / 96.17 / 96.14", "95.01 / 94.36 / 94.11"],
}
# The talk does not give the baselines' settings; these are their own papers'.
FULL = [FiniteMax(0.4, 11, 0.1), PgdTraining(0.3, 40, 0.01), Trades(0.3, 40, 0.01)]
QUICK = [FiniteMax(0.3, 3), PgdTraining(0.3, 10), Trades(0.3, 10, beta=3)]


def network() -> nn.Module:
    model = nn.Sequential(
        nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10),
    )  # fmt: skip
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_normal_(layer.weight)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]


def train(objective: Any, x: Tensor, y: Tensor, examples: int, full: bool) -> nn.Module:
    torch.manual_seed(0)
    model, steps = network().to(x.device), math.ceil(examples / BATCH_SIZE)
    order = torch.arange(len(y)) if full else torch.randperm(len(y))
    batches, optimizer = order.split(BATCH_SIZE), torch.optim.Adam(model.parameters(), 5e-4)
    for step in range(steps):
        now, progress = objective, (step + 1) / steps
        if not full:
            # A short run that meets the whole attack at once learns only to ignore its input.
            now = replace(objective, epsilon=objective.epsilon * min(1, 2.5 * progress))
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 2.5 * (1 - progress) + 0.02)
        elif step == steps // 2:
            optimizer = torch.optim.Adam(model.parameters(), 5e-5)
        rows = batches[step % len(batches)]
        loss = now(model, Batch(x[rows], y[rows], pixels=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def accuracy(model: nn.Module, x: Tensor, y: Tensor, attack: Pgd | None) -> float:
    if attack is None:
        return (model(x).argmax(1) == y).float().mean().item()
    size = 100 if x.is_cpu else 2000
    batches = (Batch(*pair, pixels=True) for pair in zip(x.split(size), y.split(size), strict=True))
    return 1 - torch.cat([attack.errors(model, batch) for batch in batches]).mean().item()


def experiment(flags: argparse.Namespace) -> Findings:
    examples = flags.examples or (6_000_000 if flags.full else 12_000)
    tested = flags.tested or (10_000 if flags.full else 300)
    require_count("examples and tested", min(examples, tested))
    device = resolve_device("auto")
    (x, y), (test_x, test_y) = (
        (torch.from_numpy(images).to(device) / 255, torch.from_numpy(labels).to(device))
        for images, labels in standard_images(flags.data)
    )
    sample = np.random.default_rng(0).permutation(len(test_y))[:tested]
    test = test_x[sample], test_y[sample]
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    panel, rows = figure.subplots(), []
    for name, objective in zip(PUBLISHED, FULL if flags.full else QUICK, strict=True):
        notices.print(f"{name}: {objective}")
        started = time.perf_counter()
        model = train(objective, x, y, examples, flags.full)
        seconds, clean = time.perf_counter() - started, accuracy(model, *test, None)
        fgsm = [accuracy(model, *test, Fgsm(epsilon)) for epsilon in EPSILONS]
        pgd = [accuracy(model, *test, Pgd(epsilon, 40, 0.01)) for epsilon in EPSILONS]
        stronger = accuracy(model, *test, Pgd(0.3, 40, restarts=9 if flags.full else 2))
        cells = (
            " / ".join(PERCENT(value) for value in part)
            for part in ([clean], fgsm, pgd, [stronger])
        )
        rows += [[name, *cells, f"{seconds:.0f}"], [f"{name}, published", *PUBLISHED[name], "", ""]]
        panel.plot([0, *EPSILONS], 100 * np.array([clean, *pgd]), "o-", label=name)
    budget = f"{examples:,} examples each, tested on {len(sample):,} images"
    panel.set(xlabel="epsilon", ylabel="accuracy under PGD in %", title=budget)
    panel.legend(frameon=False)
    note = (
        f"{'The full protocol' if flags.full else 'A reduced protocol'}: {budget}. Published: "
        "6,000,000. Attacks are at 0.2 / 0.3 / 0.4. PGD is the published 40 steps of 0.01; the "
        "last attack takes longer steps at 0.3, and restarts."
    )
    head = ["method", "clean", "FGSM", "PGD", "with restarts", "training, s"]
    return Findings(figure, [Table("Test accuracy in %", note, head, rows)])


if __name__ == "__main__":
    parser = script_parser(__doc__, "the published 100 epochs; for a GPU", "mnist")
    parser.add_argument("--examples", type=int, metavar="N", help="training examples to go through")
    parser.add_argument("--tested", type=int, metavar="N", help="test images to attack")
    run_script("robust_mnist", parser, experiment)
