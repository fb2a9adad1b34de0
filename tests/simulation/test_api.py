"""The command, Python and a deployment go through one function, and so give the same runs."""

import base64
import io
import json
import re
from dataclasses import fields

import numpy as np
import pytest
from PIL import Image

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.flower.client import client_app
from fedrobust.flower.grid import WorkerGrid, serve
from fedrobust.runtime.workers import InProcessWorker
from fedrobust.settings import Settings
from fedrobust.simulation.options import Options, RunOptions
from fedrobust.simulation.prepare import prepare
from fedrobust.training.trainer import Trainer, TrainerSetup
from tests.support.data import handwriting, random_federation
from tests.support.runs import flat, quietly

DATA = random_federation([12] * 44)
QUICK = {"rounds": 3, "progress": False}


@pytest.mark.parametrize("preset", ["quick", "paper", "best"])
@pytest.mark.usefixtures("no_kernels")
def test_a_preset_gives_the_commands_run(preset, tmp_path, no_report):
    np.savez(file := tmp_path / "hand.npz", **handwriting())
    flags = ["--model", "linear", "--strategy", "minmax", "--preset", preset, "--rounds", "3"]
    assert main(["run", "--data", str(file), *flags, "--out", str(tmp_path / "a")]) == 0
    result = fr.simulate(
        fr.load(file), "linear", "minmax", preset=preset, out=tmp_path / "b", **QUICK
    )
    assert (tmp_path / "a/users.csv").read_bytes() == (tmp_path / "b/users.csv").read_bytes()
    assert result.summary["settings"]["lr"] == {"quick": 0.8, "paper": 1.0, "best": 0.3}[preset]
    assert ("regularization=0.12" in result.summary["aggregator"]) == (preset == "best")


@pytest.mark.usefixtures("no_kernels")
def test_a_deployment_gives_the_simulations_run():
    arrays = handwriting()
    data = fr.Federation.from_arrays(arrays["images"], arrays["labels"], arrays["writer"])
    prepared = prepare(data, "linear")
    trainer = Trainer(prepared.data, TrainerSetup(prepared.match))
    grid = WorkerGrid(InProcessWorker(serve(client_app(lambda _: trainer))), 1)
    deployed = fr.simulate(fr.Deployment(grid, 1, data.classes), "linear", "minmax", **QUICK)
    simulated = fr.simulate(data, "linear", "minmax", device="cpu", **QUICK)
    assert np.array_equal(flat(deployed.model), flat(simulated.model))
    assert np.array_equal(deployed.predict(data.features), simulated.predict(data.features))
    with pytest.raises(fr.InputError, match="only training settings"):
        fr.simulate(fr.Deployment(grid, 1, data.classes), "linear", attacks=["fgsm"])
    with pytest.raises(fr.InputError, match="has label 3, but classes is 2"):
        fr.simulate(fr.Deployment(grid, 1, 2), "linear")


def test_the_typed_keywords_are_the_options_and_the_settings():
    wanted = {it.name: str(it.type) for it in (*fields(RunOptions), *fields(Settings))}
    del wanted["seed"]
    wanted |= {"sampler": "Sampler | str", "algorithm": "LocalAlgorithm | str | None"}
    declared = Options.__annotations__.items()
    assert {name: str(getattr(it, "__forward_arg__", it)) for name, it in declared} == wanted


def test_data_is_loaded_only_after_the_arguments_are_checked():
    with pytest.raises(fr.InputError, match="preset must be one of"):
        fr.simulate(lambda: pytest.fail("it was loaded"), preset="fastest")
    assert quietly(lambda: DATA).summary["rounds"] == 3


def test_a_sweeps_callbacks_see_every_run_and_can_end_one():
    seen = []

    def watch(report):
        seen.append((report.strategy, report.seed, report.round))
        return report.strategy == "tilted"

    fr.sweep(DATA, "linear", ["fedavg", "tilted"], seeds=[4, 5], callbacks=[watch], **QUICK)
    rounds = [("fedavg", 1), ("fedavg", 2), ("fedavg", 3), ("tilted", 1)]
    assert seen == [(name, seed, round) for seed in (4, 5) for name, round in rounds]


def test_labels_name_runs_in_results_files_and_the_report(tmp_path):
    strategies = {"Δ-FL <b>": fr.Superquantile(0.3), "plain": "fedavg"}
    results, _ = fr.sweep(DATA, "linear", strategies, vary={"lr": [0.2]}, out=tmp_path, **QUICK)
    assert [it.summary["strategy"] for it in results] == ["Δ-FL <b>:lr=0.2", "plain:lr=0.2"]
    assert np.array_equal(
        flat(fr.load_model(tmp_path, "plain:lr=0.2").model), flat(results[1].model)
    )
    page = fr.report(tmp_path).read_text(encoding="utf-8")
    assert "Difference from plain:lr=0.2" in page
    assert "Δ-FL &lt;b&gt;" in page
    assert (tmp_path / "figures/histograms.svg").exists()
    assert callable(fr.report)  # also now that the package of that name is in use
    with pytest.raises(fr.InputError, match=r"holds plain:lr=0.2, seed 0"):
        fr.sweep(
            DATA,
            "linear",
            {"Δ-FL <b>": fr.Superquantile(0.3), "other": "fedavg"},
            vary={"lr": [0.2]},
            out=tmp_path,
            **QUICK,
        )


def test_a_label_can_stand_in_the_text_but_not_for_two_strategies():
    assert quietly(DATA, aggregator="tilted:tilt=2,label=steep").summary["strategy"] == "steep"
    assert quietly(DATA, aggregator=fr.Tilted(), label="mine").users["strategy"][0] == "mine"
    with pytest.raises(fr.InputError, match="two strategies have the label 'a'"):
        fr.sweep(DATA, "linear", ["fedavg:label=a", "tilted:label=a"])


def test_a_report_needs_run_folders(tmp_path):
    with pytest.raises(fr.InputError, match="takes run folders"):
        fr.report(quietly(DATA))
    with pytest.raises(fr.InputError, match="joint report"):
        fr.report([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize("users", [4, 44])
def test_a_notebook_shows_the_table_and_the_histogram(users):
    result = fr.simulate(random_federation([12] * users), "linear", label="<i>", **QUICK)
    html = result._repr_html_()
    cells = re.findall(r"<t[dh]>(.*?)</t[dh]>", html)
    assert {"&lt;i&gt;", "constant prediction", f"{100 * result.summary['mean_error']:.2f}"} <= set(
        cells
    )
    assert ("p90" in cells, "site" in cells) == (users == 44, users == 4)
    picture = base64.b64decode(re.search(r'base64,([^"]+)"', html)[1])
    assert Image.open(io.BytesIO(picture)).info["Title"].startswith("arrays:")


@pytest.mark.usefixtures("no_kernels")
def test_a_factory_and_a_loss_take_parameters_in_their_text(tmp_path, no_report):
    (file := tmp_path / "net.py").write_text(
        "from torch import nn\nbuild = lambda features, width=3: nn.Linear(features, width)\n"
    )
    loss = "CrossEntropyLoss:label_smoothing=0.5"
    result = quietly(DATA, f"{file}:build:width=5", loss=loss, out=tmp_path / "run")
    assert result.model.out_features == 5
    assert result.users["loss"].min() > 0.5 * np.log(5)
    assert (
        json.loads((tmp_path / "run/summary.json").read_text())["model"] == "net.py:build:width=5"
    )
