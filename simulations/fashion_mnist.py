"""Three Fashion-MNIST classes, trained on their mean loss, the hard maximum, or the regularised."""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

import fedrobust as fr
from fedrobust._util.errors import require_count
from fedrobust._util.terminal import notices
from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.data.named import standard_images
from fedrobust.report.tables import Table
from fedrobust.results.units import PERCENT
from fedrobust.runtime.placement import resolve_device

CLASSES = {"T-shirt": 0, "coat": 4, "shirt": 6}
LAMBDA = 0.1
PUBLISHED = {
    "mean loss": "84.1 / 86.4 / 70.6",
    "hard maximum": "75.4 / 71.6 / 73.3",
    "regularised": "76.3 / 73.9 / 74.8",
}
# The released code leaves the rate undefined; these stages add up to its 5,500 steps.
FULL_RATES = [0.1] * 4000 + [0.05] * 1000 + [0.01] * 500
QUICK_PER_CLASS, QUICK_RATE = 64, 0.01


def network() -> nn.Module:
    """Pooling comes before tanh, which gives the same function for less work."""
    model = nn.Sequential(
        nn.Conv2d(1, 5, 3), nn.MaxPool2d(2), nn.Tanh(),
        nn.Conv2d(5, 10, 3), nn.MaxPool2d(2), nn.Tanh(),
        nn.Flatten(), nn.Linear(250, 100), nn.Tanh(), nn.Linear(100, 10),
    )  # fmt: skip
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_normal_(layer.weight)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]


def weight_rule(method: str) -> fr.Aggregator:
    if method == "mean loss":
        return fr.FedAvg()
    if method == "hard maximum":
        return fr.Superquantile(theta=1 / len(CLASSES))
    return fr.ChiSquarePenalty(LAMBDA / len(CLASSES))  # Proj(losses / lambda)


def train(images: list[Tensor], method: str, full: bool, steps: int) -> nn.Module:
    model, rule = network().to(images[0].device), weight_rule(method)
    optimizer = (torch.optim.SGD if full else torch.optim.Adam)(model.parameters())
    for step in range(steps):
        cosine = QUICK_RATE * (1 + np.cos(np.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = (
            FULL_RATES[step * len(FULL_RATES) // steps] if full else cosine
        )
        batch = images if full else [x[torch.randint(len(x), (QUICK_PER_CLASS,))] for x in images]
        outputs = model(torch.cat(batch)).split([len(x) for x in batch])
        pairs = zip(outputs, CLASSES.values(), strict=True)
        losses = torch.stack(
            [-functional.log_softmax(out, 1)[:, label].mean() for out, label in pairs]
        )
        cohort = fr.Cohort(
            np.arange(3), np.ones(3, np.int64), losses.detach().cpu().numpy(), step + 1
        )
        optimizer.zero_grad()
        losses.backward(losses.new_tensor(rule.weights(cohort)))
        optimizer.step()
    return model


def experiment(flags: argparse.Namespace) -> Findings:
    seeds = flags.seeds or (50 if flags.full else 5)
    steps = flags.steps or (len(FULL_RATES) if flags.full else 900)
    require_count("seeds and steps", min(seeds, steps))
    scale, device = 1 if flags.full else 255, resolve_device("auto")
    training, test = (
        [torch.from_numpy(x[y == label]).to(device) / scale for label in CLASSES.values()]
        for x, y in standard_images(flags.data)
    )
    accuracy = np.zeros((len(PUBLISHED), seeds, len(CLASSES)))
    for seed in range(seeds):
        notices.print(f"Seed {seed + 1} of {seeds}")
        for index, method in enumerate(PUBLISHED):
            torch.manual_seed(seed)
            model = train(training, method, flags.full, steps)
            pairs = zip(test, CLASSES.values(), strict=True)
            accuracy[index, seed] = [
                (model(x).argmax(1) == y).float().mean().item() for x, y in pairs
            ]

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    panel, rows = figure.subplots(), []
    for index, (method, runs) in enumerate(zip(PUBLISHED, accuracy, strict=True)):
        places = np.arange(len(CLASSES)) + 0.15 * (index - 1)
        panel.errorbar(places, 100 * runs.mean(0), 100 * runs.std(0), fmt="o", label=method)
        rows.append([method, *map(PERCENT.spread, (*runs.T, runs.min(axis=1))), PUBLISHED[method]])
    panel.set(xticks=range(len(CLASSES)), xticklabels=list(CLASSES), ylabel="test accuracy in %")
    panel.legend(frameon=False)
    how = (
        "full-batch steps on raw pixels"
        if flags.full
        else f"Adam steps on {QUICK_PER_CLASS} images a class"
    )
    note = f"{seeds} seeds of {steps:,} {how}. Published: 5,500 full-batch steps."
    head = ["method", *CLASSES, "worst", "published"]
    return Findings(figure, [Table("Test accuracy in %", note, head, rows)])


if __name__ == "__main__":
    parser = script_parser(__doc__, "50 runs of 5,500 full-batch steps; for a GPU", "fashion-mnist")
    parser.add_argument("--seeds", type=int, metavar="N")
    parser.add_argument("--steps", type=int, metavar="N")
    run_script("fashion_mnist", parser, experiment)
