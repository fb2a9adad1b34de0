"""The report's page and tables."""

import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.cli.tables import print_outcome
from fedrobust.report import page as page_module
from fedrobust.report.figures import FIGURES
from tests.support.data import handwriting
from tests.support.runs import quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

NASTY = ["<b>x</b>", "=1+1", r"a|b_$\x$&%", "'quoted", "[link](x)", "@漢字", "<script>", "-5"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_is_whole_and_users_text_stays_text(tmp_path):
    arrays = handwriting(8)
    data = fr.Federation.from_arrays(
        arrays["images"][:, None], arrays["labels"], np.array(NASTY)[arrays["writer"]], "<i>set</i>"
    )
    options = {"rounds": 4, "split": "within", "evaluate_every": 1, "lr": 1e-3, "progress": False}
    options["save_examples"] = True
    fr.sweep(data, "linear", vary={"theta": [0.2, 0.7]}, seeds=[1, 2], out=tmp_path, **options)
    assert main(["report", str(tmp_path)]) == 0

    page = Page(tmp_path / "report.html")
    assert set(NASTY) <= set(page.text)
    assert not {"script", "i", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [source[:15] for source in sources] == ["data:image/png;"] * len(FIGURES)
    for name in FIGURES:
        assert (tmp_path / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert ElementTree.parse(tmp_path / f"figures/{name}.svg").getroot().tag.endswith("svg")

    markdown, latex = ((tmp_path / f"tables.{kind}").read_text() for kind in ("md", "tex"))
    for escaped in ("&lt;b&gt;x&lt;/b&gt;", r"\=1+1", r"a\|b\_\$\\x\$&amp;%", r"[link]\(x)"):
        assert f"| {escaped} |" in markdown
    for escaped in (r"\textless{}b\textgreater{}x", r"a\textbar{}b\_\$\textbackslash{}x\$\&\%"):
        assert escaped in latex
    runs = json.loads((tmp_path / "summary.json").read_text())["runs"]
    means = [100 * run["mean_error"] for run in runs if run["strategy"] == "fedavg"]
    assert f"| fedavg | 2 | {np.mean(means):.2f}±{np.std(means, ddof=1):.2f} |" in markdown


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(page_module, "FIGURES", {})  # only to save time


def table_rows(folder):
    lines = (folder / "tables.md").read_text().splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]


@pytest.mark.usefixtures("no_figures")
def test_a_model_that_learns_nothing_is_called_no_better_than_a_constant(tmp_path, capsys):
    x, rows = np.random.default_rng(0).normal(size=(1000, 3)), np.arange(1000)
    rare = fr.Federation.from_arrays(x, rows % 25 == 0, rows // 25)
    outcome = fr.sweep(
        rare, "mlp", ["fedavg", "tilted"], rounds=9, lr=1, out=tmp_path, progress=False
    )
    verdict = "tilted is no better than a constant prediction: its error in % is 4.00"
    assert verdict in capsys.readouterr().err
    print_outcome(outcome, tmp_path)
    printed = " ".join(capsys.readouterr().out.split())
    assert verdict in printed
    assert "constant prediction 4.00 4.00 4.00 4.00" in printed
    assert main(["report", str(tmp_path)]) == 0
    assert ["constant prediction", "1", *["4.00"] * 4] in table_rows(tmp_path)
    assert ["tilted", "1", *["+0.00"] * 3, "0% / 0%"] in table_rows(tmp_path)  # and no verdict
    for name in ("report.html", "tables.md", "tables.tex"):
        assert verdict in (tmp_path / name).read_text().replace("\\%", "%")
    quietly(fr.Federation.from_arrays(x, x[:, 0] > 0, rows // 25), rounds=9)
    assert "no better" not in capsys.readouterr().err


@pytest.mark.usefixtures("no_figures")
def test_few_sites_lead_and_attacks_and_fairness_follow(tmp_path, capsys):
    x, sites = np.random.default_rng(0).normal(size=(120, 3)), np.repeat(["a", "b", "c"], 40)
    data = fr.Federation.from_arrays(x, x[:, 0] > 0, sites, sensitive=x[:, 1] > 0)
    options = {"attacks": ["fgsm:epsilon=0.5"], "rounds": 2, "out": tmp_path, "progress": False}
    outcome = fr.sweep(data, "linear", ["fedavg", "tilted"], **options)
    assert main(["report", str(tmp_path)]) == 0
    errors = [it.users["error"][it.users["split"] == "test"] for it in outcome.results]
    errors = 100 * np.array([*errors, [*outcome.results[0].summary["constant"]["errors"].values()]])
    cells = [*errors.T, errors.mean(1), errors.max(1)]
    wanted = [
        [site, *(f"{it:.2f}" for it in row)]
        for site, row in zip(["a", "b", "c", "mean", "worst"], cells, strict=True)
    ]
    rows = table_rows(tmp_path)
    assert rows[:6] == [["site", "fedavg", "tilted", "constant prediction"], *wanted]
    print_outcome(outcome, tmp_path)
    printed = " ".join(capsys.readouterr().out.split())
    assert " ".join(cell for row in wanted for cell in row) in printed
    assert "p90" not in printed + str(rows)

    summary = outcome.results[1].summary
    attacked, fairness = summary["attacks"]["fgsm:epsilon=0.5"], summary["fairness"]
    for cell in (f"{100 * attacked['mean_error']:.2f}", f"{fairness['p_percent']:.1f}"):
        assert ["tilted", "1", cell] in [row[:3] for row in rows]
        assert cell in Page(tmp_path / "report.html").text


def test_images_are_kept_only_while_they_are_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "FIGURES", {"images": FIGURES["images"]})
    arrays = handwriting(8)
    data = fr.Federation.from_arrays(arrays["images"][:, None], arrays["labels"], arrays["writer"])

    def traces():
        files = [it.name for it in tmp_path.rglob("*") if it.stem in ("images", "worst_users")]
        return sorted(files), "<img" in (tmp_path / "report.html").read_text()

    quietly(data, out=tmp_path)
    assert traces() == ([], False)
    quietly(data, out=tmp_path, resume=True, save_examples=True)
    main(["report", str(tmp_path)])
    assert traces() == (["images.png", "images.svg", "worst_users.npz"], True)
    saved = dict(np.load(tmp_path / "worst_users.npz"))
    quietly(data, out=tmp_path, resume=True)
    assert traces() == ([], False)

    del saved["allowed"]  # as format 1 saved them, unasked
    np.savez(tmp_path / "worst_users.npz", **saved)
    main(["report", str(tmp_path)])
    assert traces() == (["worst_users.npz"], False)
