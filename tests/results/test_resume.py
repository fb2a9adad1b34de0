"""Checkpoints: carrying on gives the run that was not stopped, and any change is refused."""

import json
import logging
import resource
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import fedrobust as fr
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

DATA = random_federation([1, 9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11])
pytestmark = pytest.mark.usefixtures("checkpoint_every_round", "no_report", "in_tmp_path")


def interrupt_at(number):
    def callback(report):
        if report.round == number:
            raise KeyboardInterrupt

    return [callback]


class Remembering(fr.Aggregator):
    def weights(self, cohort):
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.state["recent"] = np.r_[self.state.get("recent", 0), cohort.losses][-4:]
        return cohort.sizes ** (self.state["calls"] / 5) + self.state["recent"].sum()


class Hiding(fr.Aggregator):
    def __init__(self):
        self.calls = defaultdict(lambda: 1)  # which cannot be pickled

    def weights(self, cohort):
        self.calls["all"] += 1
        return cohort.sizes ** (self.calls["all"] / 5)


@pytest.mark.parametrize(
    ("rule", "options", "first_round"),
    [
        (fr.MinMax, {"server_optimizer": "adam"}, 5),
        (fr.AFL, {"server_optimizer": "momentum", "average_last": 0.8, "user_dropout": 0.2}, 5),
        (Remembering, {"validation_fraction": 0.1, "patience": 6, "evaluate_every": 1}, 5),
        (Hiding, {}, 1),
        (lambda: "flower.FedAdam", {}, 1),
    ],
)
def test_an_interrupted_run_resumes_to_the_unbroken_result(rule, options, first_round):
    model, seen = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3)), []
    unbroken = quietly(DATA, model, rule(), rounds=8, out="a", **options)
    with pytest.raises(KeyboardInterrupt):
        quietly(DATA, model, rule(), rounds=8, out="b", callbacks=interrupt_at(5), **options)
    resumed = quietly(
        DATA, model, rule(), rounds=8, out="b", resume=True, callbacks=[seen.append], **options
    )
    assert seen[0].round == first_round
    assert np.array_equal(flat(resumed.model), flat(unbroken.model))
    assert resumed.history["round"].tolist() == unbroken.history["round"].tolist()
    for name in ("users.csv", "runs/*/model.safetensors"):
        assert next(Path("a").glob(name)).read_bytes() == next(Path("b").glob(name)).read_bytes()


def test_a_finished_run_is_extended_and_not_redone():
    options, seen = {"aggregator": "minmax", "server_optimizer": "yogi", "lr_schedule": "step"}, []
    for rounds in (3, 3, 7):
        longer = quietly(
            DATA, rounds=rounds, out="o", resume=True, callbacks=[seen.append], **options
        )
    assert [report.round for report in seen] == list(range(1, 8))
    assert np.array_equal(flat(longer.model), flat(quietly(DATA, rounds=7, **options).model))
    assert json.loads(Path("o/summary.json").read_text())["runs"][0]["rounds"] == 7


def test_an_interrupted_extension_keeps_the_finished_results_and_can_be_shortened():
    def stop_the_second(report):
        if (report.strategy, report.round) == ("tilted", 5):
            raise KeyboardInterrupt

    def sweep(rounds):
        options = {"out": "o", "progress": False, "callbacks": [stop_the_second]}
        fr.sweep(DATA, "linear", ["fedavg", "tilted"], rounds=rounds, **options)

    def listed():
        return [run["rounds"] for run in json.loads(Path("o/summary.json").read_text())["runs"]]

    sweep(3)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            sweep(6)
        assert listed() == [6, 3]
    with pytest.raises(KeyboardInterrupt):
        quietly(DATA, rounds=10_000, out="p", callbacks=interrupt_at(4))
    assert quietly(DATA, rounds=5, out="p", resume=True).summary["rounds"] == 5


def test_other_weights_and_parameters_under_any_name_are_noticed():
    class Top(fr.Aggregator):
        def __init__(self, count):
            self._limits, self.log = [count], (logging.getLogger("top"), sys.stderr)

        def setup(self, population):
            self.users = len(population.users)

        def weights(self, cohort):
            return cohort.sizes.clip(max=self._limits[0])

    def smoothed(amount):
        return partial(nn.functional.cross_entropy, label_smoothing=amount)

    options = {"model": nn.Linear(6, 3), "aggregator": Top(5), "loss": smoothed(0.1)}
    quietly(DATA, **options)
    quietly(DATA, out="o", **options)
    quietly(DATA, out="o", resume=True, **options | {"aggregator": Top(5), "loss": smoothed(0.1)})
    for change, message in (
        ({"model": nn.Linear(6, 3)}, "initial_model was"),
        ({"aggregator": Top(6)}, r"holds Top:rest=\w+, seed 0, which is not among"),
        ({"loss": smoothed(0.2)}, "loss was"),
    ):
        with pytest.raises(fr.InputError, match=message):
            quietly(DATA, out="o", resume=True, **options | change)


def test_a_run_whose_checkpoint_is_deleted_stays_in_the_summary(monkeypatch):
    def sweep(*strategies, **options):
        fr.sweep(DATA, "linear", strategies, rounds=3, out="o", progress=False, **options)

    sweep("fedavg", "tilted")
    before = Path("o/users.csv").read_bytes()
    next(Path("o").glob("runs/02*/checkpoint.npz")).unlink()
    with pytest.raises(fr.InputError, match="holds tilted, seed 0"):
        sweep("fedavg", "minmax")
    with pytest.raises(KeyboardInterrupt):
        sweep("fedavg", "tilted", callbacks=interrupt_at(1))
    assert Path("o/users.csv").read_bytes() == before
    sweep("fedavg", "tilted")
    assert (Path("o/users.csv").read_bytes(), len(list(Path("o/runs").iterdir()))) == (before, 2)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.2}, "lr of fedavg, seed 0 was 0.1 and is now 0.2"),
        ({"rounds": 2}, "rounds of fedavg, seed 0 was 3 and is now 2"),
        ({"rounds": 9}, "cosine schedule"),
        ({"seed": 1}, "holds fedavg, seed 0, which is not among"),
        ({"model": "mlp"}, "model was linear and is now mlp"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "loss was None"),
        ({"data": random_federation(DATA.sizes, seed=1)}, "data_fingerprint was"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_a_change_is_refused_by_name_and_touches_nothing(change, message):
    options = {"data": DATA, "lr_schedule": "cosine", "out": "o", "resume": True}
    quietly(**options)
    before = snapshot("o")
    with pytest.raises(fr.InputError, match=message):
        quietly(**options | change)
    assert snapshot("o") == before


def test_a_checkpoint_that_is_damaged_newer_or_pickled_is_refused():
    quietly(DATA, out="o")
    path = next(Path("o").glob("runs/*/checkpoint.npz"))
    arrays, whole = dict(np.load(path)), path.read_bytes()
    for spoil, message in (
        (lambda: path.write_bytes(whole[:-99]), "not a zip file"),
        (lambda: np.savez(path, **arrays | {"format": 3}), "has format 3"),
        (lambda: np.savez(path, **arrays | {"summary": np.array({})}), "allow_pickle=False"),
    ):
        spoil()
        with pytest.raises(fr.InputError, match=f"checkpoint.npz.*{message}"):
            quietly(DATA, out="o", resume=True)


def test_a_disk_that_fills_gives_a_clear_error_and_keeps_the_last_checkpoint():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(report):
        if report.round == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    try:
        with pytest.raises(
            fr.FedrobustError, match=r"cannot write .*checkpoint.npz: File too large"
        ):
            quietly(DATA, "mlp", "minmax", rounds=6, out="o", callbacks=[fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("o").glob("runs/*/*")] == ["checkpoint.npz"]
    seen = []
    resumed = quietly(
        DATA, "mlp", "minmax", rounds=6, out="o", resume=True, callbacks=[seen.append]
    )
    assert seen[0].round == 4
    assert np.array_equal(flat(resumed.model), flat(quietly(DATA, "mlp", "minmax", rounds=6).model))
