"""The scripts that wrap the command, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import ROOT
from tests.support.runs import read_csv

pytestmark = pytest.mark.slow


def test_the_custom_aggregator_is_compared_with_fedavg(archive):
    script = ROOT / "simulations/custom_aggregator.py"
    flags = f"--data {archive} --model mlp --lr 0.01 --rounds 3 --users-per-round 4 --split users"
    flags = [*flags.split(), "--workers", "1", "--out", "out"]
    subprocess.run([sys.executable, script, *flags], check=True)
    ours, theirs = json.loads(Path("out/summary.json").read_text())["runs"][::-1]
    assert (theirs["strategy"], ours["aggregator"]) == ("fedavg", "WorstHalf")
    assert {row["users_trained"] for row in read_csv(f"out/{ours['folder']}/history.csv")} == {"2"}


def test_the_published_table_has_every_row(archive):
    flags = ["--data", archive, "--model", "linear", "--seed", "1", "--rounds", "2", "--out", "out"]
    subprocess.run([sys.executable, ROOT / "simulations/published_table.py", *flags], check=True)
    runs = json.loads(Path("out/linear/summary.json").read_text())["runs"]
    rows = Path("out/table.md").read_text(encoding="utf-8").splitlines()[4:14]
    for run, row in zip(runs, rows, strict=True):
        assert f"| 1 | {100 * run['mean_error']:.2f} / {100 * run['p90_error']:.2f} |" in row
    assert rows[1].endswith("35.02 / 48.44 |")
