"""Fair logistic regression on Adult: Rényi against Pearson and HSIC, centrally and over users.

The sensitive attribute is sex, which the model does not see. Users are native countries.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fedrobust as fr
from fedrobust._util.errors import require_count
from fedrobust._util.terminal import notices
from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.data.named import ADULT_FILES, published_files
from fedrobust.data.tables.new_rows import new_rows
from fedrobust.models.loss import class_scores
from fedrobust.objectives import Batch, Renyi, parity
from fedrobust.report.tables import Table

TEMPERATURE, RATE = 0.1, 0.2
STRENGTHS = (0, 0.3, 1, 3, 10, 30, 100)
FEDERATED_STRENGTHS = (0, 3, 30)
TARGET = 97


class Point(NamedTuple):
    strength: float
    training_p_percent: float
    accuracy: float
    p_percent: float
    violation: float


def pearson(scores: Tensor, groups: Tensor) -> Tensor:
    return torch.corrcoef(torch.stack([scores, groups.float()]))[0, 1].square()


def hsic(scores: Tensor, groups: Tensor) -> Tensor:
    """With linear kernels it is the squared covariance, here scaled to the range of the others."""
    return 16 * torch.cov(torch.stack([scores, groups.float()]))[0, 1].square()


def penalised(penalty: Callable[[Tensor, Tensor], Tensor]) -> Callable[[float], Any]:
    """The baselines get the same sharpened probabilities as Rényi does."""

    def objective(strength: float, model: nn.Module, batch: Any) -> Tensor:
        outputs = model(batch.inputs)
        scores = (class_scores(outputs) / TEMPERATURE).softmax(dim=1)[:, 1]
        return batch.loss.of_batch(outputs, batch.targets) + strength * penalty(
            scores, batch.groups
        )

    return lambda strength: lambda model, batch: objective(strength, model, batch)


def logistic(features: int) -> nn.Module:
    return nn.Linear(features, 1)


def fit_centrally(batch: Batch, objective: Any, steps: int) -> nn.Module:
    torch.manual_seed(0)
    model = logistic(batch.inputs.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        objective(model, batch).backward()
        optimizer.step()
        schedule.step()
    return model


def fit_over_users(data: fr.Federation, strength: float, rounds: int) -> fr.Result:
    """Each round, every country takes one step on all its rows but the few held out."""
    return fr.simulate(
        data,
        logistic,
        objective=f"renyi:strength={strength},temperature={TEMPERATURE}",
        rounds=rounds,
        users_per_round=len(data.users),
        batch_size=len(data.labels),
        server_optimizer="adam",
        lr=1,
        server_lr=RATE,
        server_lr_schedule="cosine",
        split="within",
        test_fraction=0.01,
        workers=0,
        progress=False,
    )


def experiment(flags: argparse.Namespace) -> Findings:
    training_file, test_file = published_files(flags.data, ADULT_FILES)
    data = fr.load(training_file, sensitive="sex")
    test = fr.load(test_file, sensitive="sex", partition="iid:users=1")
    assert data.schema
    steps = flags.steps or (5000 if flags.full else 400)
    require_count("steps", steps)
    test_features = new_rows(test_file, data.schema)

    def point(strength: float, model: nn.Module, scaling: Any) -> Point:
        def decide(features: Any) -> Any:
            return (model(torch.from_numpy(scaling(features)))[:, 0] > 0).numpy()

        seen = parity(decide(data.features), np.asarray(data.groups))
        decisions = decide(test_features)
        fairness = parity(decisions, np.asarray(test.groups)).values()
        return Point(
            strength, seen["p_percent"], 100 * (decisions == test.labels).mean(), *fairness
        )

    notices.print("Rényi, over users")
    runs = {strength: fit_over_users(data, strength, steps) for strength in FEDERATED_STRENGTHS}
    curves = {"Rényi, over users": [point(it, run.model, run.scaling) for it, run in runs.items()]}
    scaling = runs[0].scaling
    x, y = torch.from_numpy(scaling(data.features)), torch.from_numpy(data.labels)
    batch = Batch(x, y, groups=torch.tensor(data.groups))
    for name, objective in {
        "Rényi": lambda strength: Renyi(strength, TEMPERATURE),
        "Pearson": penalised(pearson),
        "HSIC": penalised(hsic),
    }.items():
        notices.print(name)
        curves[name] = [
            point(it, fit_centrally(batch, objective(it), steps), scaling) for it in STRENGTHS
        ]

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    (by_ratio, by_gap), rows = figure.subplots(1, 2, sharey=True), []
    for name, curve in curves.items():
        _, _, accuracy, p_percent, violation = np.array(curve).T
        by_ratio.plot(p_percent, accuracy, "o-", label=name, markersize=4)
        by_gap.plot(violation, accuracy, "o-", markersize=4)
        chosen = next((it for it in curve if it.training_p_percent >= TARGET), curve[-1])
        for label, it in (
            (f"no penalty, {name.partition(', ')[2] or 'central'}", curve[0]),
            (name, chosen),
        ):
            row = [
                label,
                f"{it.strength:g}",
                f"{it.accuracy:.2f}",
                f"{it.p_percent:.1f}",
                f"{it.violation:.4f}",
            ]
            if row not in rows:
                rows.append(row)
    by_ratio.set(xlabel="p%", ylabel="test accuracy in %")
    by_gap.set(xlabel="demographic-parity violation")
    by_ratio.legend(frameon=False)
    note = (
        f"On adult.test, after {steps:,} steps, at the least strength that reaches a p% of "
        f"{TARGET} on the training rows, or else the greatest. The talk draws curves without "
        "numbers; the authors' code records 85.27% with no penalty."
    )
    head = ["penalty", "strength", "accuracy", "p%", "violation"]
    return Findings(figure, [Table("Accuracy and fairness", note, head, rows)])


if __name__ == "__main__":
    parser = script_parser(__doc__, "the published 5,000 steps", "adult")
    parser.add_argument("--steps", type=int, metavar="N")
    run_script("renyi_adult", parser, experiment)
