"""Each script runs from its flags to its picture, on a small budget."""

import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from fedrobust.data.named import ADULT_FILES, IDX_FILES
from tests.support.data import idx
from tests.support.files import ROOT

pytestmark = pytest.mark.usefixtures("no_kernels")


def run(name, *flags):
    script = ROOT / f"simulations/{name}.py"
    arguments = [name, "--out", "out", *map(str, flags)]
    with patch.object(sys, "argv", arguments), pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    return stop.value.code


def table(name, *flags):
    assert run(name, *flags) == 0
    assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
    lines = Path(f"out/{name}.md").read_text(encoding="utf-8").splitlines()
    return {cells[0]: cells[1:] for it in lines if len(cells := it[2:-2].split(" | ")) > 1}


@pytest.fixture(autouse=True)
def images(in_tmp_path):
    """Ten classes, each a bright band of its own."""
    labels = np.arange(200) % 10
    bands = 255 * (np.arange(28) // 2.8 == labels[:, None])[:, :, None].repeat(28, axis=2)
    for name, array in zip(IDX_FILES, [bands, labels] * 2, strict=True):
        Path(name).write_bytes(idx(array))


def test_dro_regression_helps_the_minority_and_never_overwrites(capsys):
    rows = table("dro_regression")
    assert float(rows["KL-DRO, tilt 0.5"][2]) < float(rows["least squares"][2]) - 1
    assert run("dro_regression") == 2
    assert "already holds" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.exhaustive
def test_extragradient():
    rows = table("extragradient")
    assert float(rows["double stepsize: log-log slope"][0]) == pytest.approx(-1, abs=0.05)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_wasserstein():
    rows = table("wasserstein")
    assert float(rows["fedavg, radius 0.3"][-1]) < float(rows["fedavg, plain"][-1]) / 2


def test_transport_gan_moves_its_samples_onto_the_data(monkeypatch):
    figures, save = [], Figure.savefig

    def keep(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    assert table("transport_gan", "--steps", 300)["300"][0].endswith(" of 25")
    real, generated = (panel.lines[0].get_xydata()[:1000] for panel in figures[0].axes)
    costs = cdist(real, generated)
    # The exact Wasserstein distance. It starts at 3.7; covering the modes takes far more steps.
    assert costs[linear_sum_assignment(costs)].mean() < 1.1


@pytest.mark.parametrize("full", [[], ["--full"]])
def test_fashion_mnist(full):
    rows = table("fashion_mnist", "--data", ".", "--seeds", 1, "--steps", 30, *full)
    assert rows["regularised"][:4] == ["100.00"] * 4


@pytest.mark.slow
@pytest.mark.exhaustive
def test_robust_mnist():
    rows = table("robust_mnist", "--data", ".", "--examples", 400, "--tested", 10)
    for method in ("finite maximum", "PGD training", "TRADES"):
        assert float(rows[method][0]) >= max(50, float(rows[method][3]))


@pytest.mark.slow
def test_renyi_adult(real_adult):
    for name in ADULT_FILES:
        lines = (real_adult / name).read_bytes().splitlines(keepends=True)
        Path(name).write_bytes(b"".join(lines[::5]))
    rows = table("renyi_adult", "--data", ".", "--steps", 30)
    assert float(rows["Rényi"][2]) > float(rows["no penalty, central"][2]) + 20


@pytest.mark.parametrize("name", ["fashion_mnist", "robust_mnist", "renyi_adult"])
def test_missing_data_is_one_line(name, capsys):
    assert run(name, "--data", "nowhere") == 2
    assert capsys.readouterr().err.startswith("error: nowhere is not a folder with")


def test_private_learns_at_every_budget_and_pays_for_privacy():
    found = table("private", "--rounds", 15)
    means = {budget: float(found[budget][0].split(" / ")[0]) for budget in ("3", "10", "none")}
    assert 0 < means["none"] != means["3"] < 70
