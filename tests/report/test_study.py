"""Which runs of several folders count as one strategy."""

from pathlib import Path

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.report.study import read_study
from tests.support.data import random_federation
from tests.support.runs import quietly


def test_one_name_for_different_code_is_not_one_row(in_tmp_path, no_report):
    rules = [lambda _, it: it.sizes, lambda _, it: it.sizes, lambda _, it: it.losses]
    for seed, (out, weights) in enumerate(zip("abc", rules, strict=True)):
        rule = type("Mine", (fr.Aggregator,), {"weights": weights})()
        quietly(random_federation([9] * 8), aggregator=rule, out=out, seed=seed)
    assert list(read_study([*map(Path, "abc")]).runs) == ["Mine (a, b)", "Mine (c)"]


def test_folders_are_pooled_only_where_their_runs_are_alike(capsys, in_tmp_path, no_report):
    data = random_federation([9] * 12)
    quietly(data, out="a")
    quietly(data, out="b", seed=1)
    quietly(data, out="c", seed=1, lr=0.5)
    quietly(random_federation([8] * 12), out="d")
    assert list(read_study([Path("a"), Path("b")]).runs["fedavg"]) == [0, 1]
    assert list(read_study([Path("a"), Path("c")]).runs) == ["fedavg (a)", "fedavg (c)"]
    vary = {"vary": {"lr": [0.1, 0.5]}, "rounds": 1, "progress": False}
    fr.sweep(data, "linear", ["tilted", "fedavg"], out="e", **vary)
    study = read_study([Path("e")])
    assert (study.baseline, study.baseline_for("tilted:lr=0.5")) == (
        "fedavg:lr=0.1",
        "fedavg:lr=0.5",
    )
    for folders, message in (
        ("a d --out x", "different data"),
        ("a b", "--out"),
        ("z", "z/summary.json"),
    ):
        assert main(["report", *folders.split()]) == 2
        assert message in capsys.readouterr().err
