"""Many runs in one folder, of which some fail."""

import json
from pathlib import Path

import pytest

from fedrobust.cli import main
from tests.support.runs import read_csv

pytestmark = pytest.mark.usefixtures("no_kernels")


def test_a_sweep_reports_a_diverged_run_and_then_does_only_what_is_missing(capsys, archive):
    flags = ["sweep", "--data", archive, "--model", "mlp", "--rounds", "6", "--lr", "0.01"]
    flags += ["--preset", "paper", "--out", "o"]
    flags += ["--strategy", "fedavg", "superquantile", "tilted:lr=1e25", "--vary", "theta=0.3,0.6"]
    assert main([*flags, "--seed", "1"]) == 1
    printed = capsys.readouterr()
    assert "tilted:lr=1e25, seed 1: training diverged" in printed.err
    assert "diverged" in printed.out
    assert "tilted:lr=1e25, seed 1: training diverged" in Path("o/report.html").read_text()
    before = {path: path.stat().st_mtime_ns for path in Path("o").glob("runs/*/checkpoint.npz")}

    assert main([*flags, "--seed", "2", "1"]) == 1
    assert "4 of 8 runs to do" in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in before} == before
    summary = json.loads(Path("o/summary.json").read_text())
    names = ["fedavg", "superquantile:theta=0.3", "superquantile:theta=0.6"]
    assert [run["strategy"] for run in summary["runs"]] == names * 2
    assert [failure["seed"] for failure in summary["failed"]] == [2, 1]
    assert len(read_csv("o/users.csv")) == 6 * 12


@pytest.mark.usefixtures("no_report")
def test_an_exception_ends_only_its_own_runs_and_is_shown_once(capsys, archive):
    rule = (
        "import fedrobust\nclass Mine(fedrobust.Aggregator):\n    weights = lambda _, it: it.{}\n"
    )
    flags = ["sweep", "--data", archive, "--model", "linear", "--rounds", "2", "--out", "o"]
    flags += ["--seed", "1", "2"]
    flags += ["--strategy", "mine.py:Mine", "fedavg"]
    Path("mine.py").write_text(rule.format("typo"))
    assert main(flags) == 1
    assert capsys.readouterr().err.count("Traceback") == 1
    Path("mine.py").write_text(rule.format("sizes"))
    assert main(flags) == 0
    assert "2 of 4 runs to do" in capsys.readouterr().err
