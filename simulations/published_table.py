"""The EMNIST table of the Δ-FL paper, with two rows that it lacks, beside the published figures.

Run it again to carry on. Other flags, such as --data and --workers, go to `fedrobust sweep`.
"""

import argparse
import sys
from pathlib import Path

from fedrobust.cli import main as fedrobust
from fedrobust.report.study import read_study
from fedrobust.report.tables import Table

MODELS = ("linear", "convnet")
# The method, its strategy for each model, and its published mean / p90 for each model. The
# paper's "AFL" is q-FFL with q=10. It does not report FedProx's mu.
ROWS = [
    ("FedAvg", "fedavg", "fedavg", "34.38 / 49.66", "16.64 / 28.46"),
    ("Δ-FL 0.5", *["superquantile:theta=0.5"] * 2, "35.02 / 48.44", "15.49 / 23.69"),
    ("FedAvg, equal weights", *["fedavg:weighting=equal"] * 2, "", ""),
    ("regularised min-max", "minmax", "minmax", "", ""),
    ("Δ-FL 0.8", *["superquantile:theta=0.8"] * 2, "34.49 / 49.10", "16.09 / 26.23"),
    ("Δ-FL 0.1", *["superquantile:theta=0.1"] * 2, "38.33 / 50.34", "16.37 / 25.46"),
    ("FedProx", *["fedprox:mu=0.01"] * 2, "33.82 / 49.15", "16.02 / 27.01"),
    ("q-FFL", "qfedavg:q=1", "qfedavg:q=0.001", "34.34 / 49.90", "16.59 / 28.02"),
    ("tilted", *["tilted:tilt=1"] * 2, "34.02 / 48.59", "15.68 / 25.46"),
    ('"AFL"', *["qfedavg:q=10"] * 2, "39.33 / 51.62", "33.01 / 45.08"),
]


def beside_published(model: str, folder: Path) -> Table:
    study, rows = read_study([folder]), []
    for method, *columns in ROWS:
        strategy, published = columns[MODELS.index(model) :: 2]
        if strategy in study.runs:
            ours = (
                study.unit.spread(study.values(strategy, f"{it}_error")) for it in ("mean", "p90")
            )
            rows.append([method, str(len(study.runs[strategy])), " / ".join(ours), published])
    note = "Mean / p90 of test writers' errors, in %. The published figures are over five seeds."
    return Table(
        f"{study.facts['dataset']}, {model}", note, ["method", "seeds", "ours", "published"], rows
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seed", nargs="+", default=list("12345"))
    parser.add_argument("--data", default="femnist")
    parser.add_argument("--out", type=Path, default=Path("runs/published-table"))
    flags, others = parser.parse_known_args()
    tables, worst = [], 0
    for model in flags.model:
        strategies = [row[1 + MODELS.index(model)] for row in ROWS]
        command = ["sweep", "--preset", "paper", "--model", model, "--data", flags.data]
        command += [
            "--strategy",
            *strategies,
            "--seed",
            *flags.seed,
            "--out",
            str(flags.out / model),
        ]
        status = fedrobust([*command, *others])
        if status > 1 or not (flags.out / model / "users.csv").exists():
            return status
        worst = max(worst, status)
        tables.append(beside_published(model, flags.out / model).markdown())
    (flags.out / "table.md").write_text("\n".join(tables), encoding="utf-8")
    print(*tables, sep="\n")
    return worst


if __name__ == "__main__":
    sys.exit(main())
