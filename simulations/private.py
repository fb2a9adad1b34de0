"""Mean and tail error against the privacy budget, for FedAvg and superquantile.

The task follows the private Δ-FL paper: ten Gaussian classes, training users with mild label
skew, and test users who have almost one class each. Its draw of the classes is not published, so
compare the shapes of the curves rather than their heights.
"""

import argparse
import math

import numpy as np
from matplotlib.figure import Figure

import fedrobust as fr
from fedrobust.cli.script import Findings, run_script, script_parser
from fedrobust.report.tables import Table

CLASSES, INFORMATIVE, REDUNDANT, NOISE, SEPARATION, EXAMPLES = 10, 15, 2, 3, 5.0, 100
# By split: the number of users, and the concentration of their Dirichlet over the classes.
USERS = {"train": (2500, 0.5), "validation": (500, 0.01), "test": (500, 0.01)}
RULES = {"FedAvg": "fedavg", "superquantile": "superquantile:theta=0.25"}
EPSILONS = (3, 5, 10, math.inf)
# Mean and p90 error in % at each of those, as read off the paper's plot.
PUBLISHED = {
    "FedAvg": ((23.8, 55.5), (23.6, 55.7), (23.6, 55.3), (23.5, 55.5)),
    "superquantile": ((24.2, 53.7), (24.2, 51.4), (24.0, 50.9), (23.8, 49.5)),
}


def gaussian_classes() -> fr.Federation:
    """Each class has a centre and a covariance of its own."""
    # Draws differ widely in difficulty. This is the first that is about as hard as the paper's.
    random = np.random.default_rng(1)
    centres = SEPARATION * random.choice([-1, 1], (CLASSES, INFORMATIVE))
    centres = centres * random.random((CLASSES, 1)) * random.random(INFORMATIVE)
    mixings = random.uniform(-1, 1, (CLASSES, INFORMATIVE, INFORMATIVE))
    mixes = [random.dirichlet(np.full(CLASSES, alpha), count) for count, alpha in USERS.values()]
    y = np.concatenate([random.choice(CLASSES, EXAMPLES, p=it) for it in np.concatenate(mixes)])
    x = random.normal(size=(len(y), INFORMATIVE))
    for label in range(CLASSES):
        x[y == label] = x[y == label] @ mixings[label] + centres[label]
    redundant = x @ random.uniform(-1, 1, (INFORMATIVE, REDUNDANT))
    x = np.c_[x, redundant, random.normal(size=(len(y), NOISE))]
    sides = np.repeat(list(USERS), [EXAMPLES * count for count, _ in USERS.values()])
    return fr.Federation.from_arrays(x, y, np.arange(len(y)) // EXAMPLES, "gaussians", split=sides)


def errors_at(
    data: fr.Federation, rule: str, epsilon: float, flags: argparse.Namespace
) -> tuple[float, float]:
    """Return the test users' mean and p90, with the clip that has the best validation p90."""
    clips = [0.03, 0.1, 0.3, 1.0] if flags.full else [0.3]
    privacy = {"dp_epsilon": [epsilon], "dp_delta": [1 / USERS["train"][0]], "dp_clip": clips}
    outcome = fr.sweep(
        data,
        "linear",
        [rule],
        seeds=range(3 if flags.full else 1),
        vary=privacy if math.isfinite(epsilon) else None,
        rounds=flags.rounds,
        users_per_round=100,
        batch_size=EXAMPLES,
        lr=0.1,
        scaling="none",
        progress=False,
    )
    runs: dict[str, list[list[float]]] = {}
    for summary in (result.summary for result in outcome.results):
        figures = summary["validation"]["p90_error"], summary["mean_error"], summary["p90_error"]
        runs.setdefault(summary["strategy"], []).append(list(figures))
    _, mean, p90 = min(tuple(np.mean(seeds, axis=0)) for seeds in runs.values())
    return 100 * mean, 100 * p90


def experiment(flags: argparse.Namespace) -> Findings:
    data = gaussian_classes()
    ours = {name: [errors_at(data, it, e, flags) for e in EPSILONS] for name, it in RULES.items()}
    budgets = [f"{it:g}" if math.isfinite(it) else "none" for it in EPSILONS]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for column, panel in enumerate(figure.subplots(1, 2)):
        for index, name in enumerate(RULES):
            for found, style, label in (
                (ours, "o-", name),
                (PUBLISHED, "x--", f"{name}, published"),
            ):
                values = [pair[column] for pair in found[name]]
                panel.plot(budgets, values, style, color=f"C{index}", label=label)
        panel.set(xlabel="ε", ylabel=f"{('mean', 'p90')[column]} test error in %")
    figure.axes[0].legend(loc="upper right")
    head = ["ε", *RULES, *(f"{name}, published" for name in RULES)]
    columns = [*ours.values(), *PUBLISHED.values()]
    rows = [
        [budget, *("{:.1f} / {:.1f}".format(*it[row]) for it in columns)]
        for row, budget in enumerate(budgets)
    ]
    note = f"{flags.rounds} rounds; δ = 1/2,500. Choosing the clip is not charged to the budget."
    return Findings(figure, [Table("Mean / p90 error in % on 500 test users", note, head, rows)])


def main() -> None:
    parser = script_parser(__doc__, full="three seeds, and the clip chosen on validation users")
    parser.add_argument("--rounds", type=int, default=1000)
    run_script("private", parser, experiment)


if __name__ == "__main__":
    main()
