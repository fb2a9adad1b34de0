"""Many runs in one folder, and what watches a run: callbacks, early stopping and logs."""

import gc
import json
from pathlib import Path

import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import fedrobust as fr
from fedrobust.cli import main
from tests.helpers import flat, handwriting, quietly, random_federation, read_csv

DATA = random_federation([9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11, 30] * 2)


def test_a_sweep_reports_a_diverged_run_and_then_does_only_what_is_missing(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    np.savez("hand.npz", **handwriting())
    flags = [
        "sweep",
        "--data",
        "hand.npz",
        "--model",
        "mlp",
        "--rounds",
        "6",
        "--lr",
        "0.01",
        "--preset",
        "paper",
        "--out",
        "o",
    ]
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


def test_an_exception_ends_only_its_own_runs_and_is_shown_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("hand.npz", **handwriting())
    rule = (
        "import fedrobust\nclass Mine(fedrobust.Aggregator):\n    weights = lambda _, it: it.{}\n"
    )
    flags = [
        "sweep",
        "--data",
        "hand.npz",
        "--model",
        "linear",
        "--rounds",
        "2",
        "--seed",
        "1",
        "2",
        "--out",
        "o",
    ]
    flags += ["--strategy", "mine.py:Mine", "fedavg"]
    Path("mine.py").write_text(rule.format("typo"))
    assert main(flags) == 1
    assert capsys.readouterr().err.count("Traceback") == 1
    Path("mine.py").write_text(rule.format("sizes"))
    assert main(flags) == 0
    assert "2 of 4 runs to do" in capsys.readouterr().err


def test_every_seed_saves_the_frozen_values_that_it_trained_with(tmp_path):
    def build(features, outputs):
        frozen = nn.Linear(features, 20).requires_grad_(False)
        return nn.Sequential(frozen, nn.Tanh(), nn.Linear(20, outputs))

    options = {"seeds": [1, 2], "rounds": 5, "out": tmp_path, "progress": False}
    for result in fr.sweep(DATA, build, "fedavg", **options).results:
        wrong = (
            fr.load_model(tmp_path, seed=result.summary["seed"], model=build).predict(DATA.features)
            != DATA.labels
        )
        assert np.add.reduceat(wrong, DATA.offsets[:-1]) / DATA.sizes == pytest.approx(
            result.users["error"]
        )


def test_a_callback_sees_each_model_and_can_end_the_run():
    models = []
    result = quietly(
        DATA, rounds=9, callbacks=[lambda it: models.append(it.model) or it.round == 4]
    )
    assert result.summary["rounds"] == len(models) == 4
    assert np.array_equal(flat(models[1]), flat(quietly(DATA, rounds=2).model))

    averaged = quietly(DATA, rounds=4, average_last=0.5)
    assert flat(averaged.model) == pytest.approx((flat(models[2]) + flat(models[3])) / 2, abs=1e-7)


def test_early_stopping_returns_the_best_validated_model():
    options = {"validation_fraction": 0.2, "lr": 3}
    result = quietly(
        DATA, rounds=500, evaluate_every=2, patience=3, stop_on="mean_error", **options
    )
    curve = result.history["validation_mean_error"]
    best = np.nanargmin(curve) + 1
    assert (result.summary["best_round"], result.summary["rounds"]) == (best, best + 6)
    assert result.summary["validation"]["mean_error"] == curve[best - 1]
    assert np.array_equal(flat(result.model), flat(quietly(DATA, rounds=best, **options).model))
    assert not any(name.startswith("test") for name in result.history)


def test_tensorboard_reads_the_history(tmp_path):
    history = quietly(DATA, rounds=6, evaluate_every=2, out=tmp_path, tensorboard=True).history
    (folder,) = (tmp_path / "tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload().Scalars("test_p90_error")
    assert [event.step for event in events] == [2, 4, 6]
    assert [event.value for event in events] == pytest.approx(history["test_p90_error"][1::2])


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def test_memory_is_flat_over_rounds_and_over_calls():
    # The model is 0.17 MB and the data 12 MB, so keeping one a round or a call would show.
    data, during = random_federation([2] * 10 + [500_000 // 20] * 20), []
    watch = [lambda report: report.round in (100, 1000) and during.append(megabytes())]
    quietly(DATA, "mlp", "minmax", rounds=1000, lr=0.01, server_optimizer="adam", callbacks=watch)
    assert during[1] - during[0] < 10

    after = []
    for number in range(20):
        fresh = fr.Federation.from_arrays(
            data.features + 1, data.labels, data.users.repeat(data.sizes)
        )
        quietly(fresh, "linear", rounds=1, max_local_steps=1)
        after += [megabytes()] if number in (4, 19) else []
    assert after[1] - after[0] < 50
