"""`fedrobust run` and `fedrobust strategies`, from flags to files and tables."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from fedrobust.aggregators.registry import AGGREGATORS
from fedrobust.cli import main
from fedrobust.models.building import build_model
from fedrobust.simulation.strategies import StrategySpec
from tests.support.data import handwriting
from tests.support.runs import read_csv

pytestmark = pytest.mark.usefixtures("no_kernels")

SMALL = ["--model", "linear", "--rounds", "3", "--users-per-round", "4", "--workers", "0"]
SMALL += ["--split", "users"]


def test_the_run_folder_agrees_with_itself_and_the_table(archive, capsys):
    flags = ["--seed", "1", "2", "--precision", "float32", "--out", "out"]
    assert main(["run", "--data", archive, *SMALL, *flags]) == 0
    table = capsys.readouterr().out
    summary, rows = json.loads(Path("out/summary.json").read_text()), read_csv("out/users.csv")
    assert (summary["format"], summary["dataset"], len(summary["runs"])) == (2, "hand", 8)
    assert ",".join(rows[0]) == "strategy,seed,user,split,examples,loss,error"
    assert Image.open("out/histogram.png").width > 500

    arrays = handwriting()
    for run in summary["runs"]:
        own = [
            row
            for row in rows
            if (row["strategy"], int(row["seed"])) == (run["strategy"], run["seed"])
        ]
        errors = [float(row["error"]) for row in own if row["split"] == "test"]
        assert (len(own), run["p90_error"]) == (12, np.percentile(errors, 90))
        folder = Path("out", run["folder"])
        assert [row["round"] for row in read_csv(folder / "history.csv")] == ["1", "2", "3"]

        model = build_model("linear", (1, 28, 28), 4, seed=0)
        model.load_state_dict(load_file(folder / "model.safetensors"))
        scaling, first = load_file(folder / "scaling.safetensors"), arrays["writer"] == 0
        x = torch.from_numpy(arrays["images"][first]) * scaling["factor"] + scaling["offset"]
        loss = torch.nn.functional.cross_entropy(
            model(x), torch.from_numpy(arrays["labels"][first])
        )
        assert loss.item() == pytest.approx(float(own[0]["loss"]), abs=1e-5)
    strategies = ["fedavg", "fedavg:weighting=equal", "superquantile:theta=0.5", "minmax"]
    lines = {words[0]: words[1:] for words in map(str.split, table.splitlines()[::-1]) if words}
    assert lines["site"][:4] == strategies
    for strategy, cell in zip(strategies, lines["mean"], strict=False):
        means = [100 * run["mean_error"] for run in summary["runs"] if run["strategy"] == strategy]
        assert cell == f"{np.mean(means):.2f}±{np.std(means, ddof=1):.2f}"


def test_without_a_data_host_the_stand_in_is_named_everywhere(
    offline, glyphs_generated_once, tmp_path, capsys
):
    assert main(["run", *SMALL, "--strategy", "fedavg", "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr()
    assert "NOT real writers" in printed.err
    assert "generated-glyphs" in printed.out
    for file in (tmp_path / "out").rglob("*.*"):
        if file.suffix == ".safetensors":
            assert safe_open(file, "pt").metadata() == {"dataset": "generated-glyphs"}
        else:
            assert b"generated-glyphs" in file.read_bytes()


@pytest.mark.usefixtures("no_report")
def test_users_text_stays_text(capsys, in_tmp_path):
    arrays = handwriting()
    arrays["writer_names"][:2] = "=1+1", 'a,"é"'
    np.savez(r"[red]$\x$.npz", **arrays)
    assert (
        main(["run", "--data", r"[red]$\x$.npz", *SMALL, "--strategy", "fedavg", "--out", "o"]) == 0
    )
    assert r"[red]$\x$" in capsys.readouterr().out
    assert [row["user"] for row in read_csv("o/users.csv")[:2]] == ["'=1+1", 'a,"é"']


@pytest.mark.usefixtures("no_report")
def test_the_best_preset_tunes_minmax_unless_told_otherwise(archive):
    flags = ["--preset", "best", "--strategy", "minmax", "minmax:regularization=2", "--out", "out"]
    assert main(["run", "--data", archive, *SMALL, *flags]) == 0
    tuned, told = json.loads(Path("out/summary.json").read_text())["runs"]
    assert tuned["aggregator"].startswith("minmax:regularization=0.12,")
    assert told["aggregator"].startswith("minmax:regularization=2,")
    assert tuned["settings"]["augment"] == told["settings"]["augment"] > 0


def test_every_listed_strategy_can_be_pasted_back(capsys):
    assert main(["strategies"]) == 0
    listed = [
        line for line in capsys.readouterr().out.splitlines() if line[:1].islower() and "=" in line
    ]
    assert [spec.partition(":")[0] for spec in listed] == [*AGGREGATORS, "local"]
    for spec in listed:
        pasted, named = (StrategySpec(it).build() for it in (spec, spec.partition(":")[0]))
        assert (pasted.strategy, pasted.settings) == (named.strategy, named.settings)


@pytest.mark.usefixtures("no_report")
def test_a_run_is_never_overwritten(archive, capsys):
    command = ["run", "--data", archive, *SMALL, "--strategy", "fedavg", "--out", "out"]
    assert main(command) == 0
    before = Path("out/users.csv").read_bytes()
    assert main([*command, "--seed", "5"]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert Path("out/users.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rounds many", "--rounds: invalid int value: 'many'"),
        ("--rounds 0", "rounds must be a whole number, at least 1"),
        ("--preset fast", "invalid choice: 'fast'"),
        ("--seed -1", "seed must be"),
        ("--workers -1", "workers must be"),
        ("--strategy fedmagic", "unknown strategy 'fedmagic'"),
        ("--strategy superquantile:theta=2", "theta must be a finite number above 0 and at most 1"),
        ("--strategy superquantile:alpha=1", "its parameters are: theta, weighting"),
        ("--strategy nothing.py:Rule", "no such file: nothing.py"),
        ("--strategy flower.Magic", "unknown strategy 'flower.Magic'; choose from flower.Bulyan"),
        ("--strategy flower.Krum --server-optimizer adam", "takes no server settings"),
        ("--vary tilt=1,2", "no strategy has a parameter 'tilt'"),
        ("--target income", "is not a table"),
        ("--ray-address 127.0.0.1:1", "cannot reach a Ray cluster"),
        ("--data nothing.npz", "no such file: nothing.npz"),
        ("--data femnist", "cannot reach"),
        ("--users-per-round 500", "only 6 of the 12 users"),
        ("--out hand.npz", "cannot create hand.npz"),
        pytest.param(
            "--device cuda",
            "finds no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(archive, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["run", "--data", archive, *SMALL, "--out", "out", *flags.split()]))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code
    assert message in line
    assert not Path("out").exists()
