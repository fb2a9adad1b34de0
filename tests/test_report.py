import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.report.differences import paired_differences
from fedrobust.report.figures import FIGURES
from fedrobust.report.study import Record, read_study
from fedrobust.results.statistics import error_statistics
from tests.helpers import handwriting, quietly, random_federation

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


def record(errors):
    return Record(error_statistics(errors), np.arange(len(errors)), None, errors, {}, {})


def test_intervals_over_seeds_are_those_of_a_paired_t_test():
    errors = np.random.default_rng(0).beta(2, 9, (4, 2, 50))
    (ours,) = paired_differences([(record(a), record(b)) for a, b in errors], ["p90_error"])
    before, after = np.percentile(errors, 90, axis=2).T
    assert ours[1:] == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))


@pytest.mark.parametrize("users", [300, 20_000])
def test_with_one_seed_the_interval_of_the_mean_is_that_of_a_paired_t_test_over_users(users):
    random = np.random.default_rng(0)
    before = random.beta(2, 9, users)
    after = before + random.normal(-0.01, 0.02, users)
    (ours,) = paired_differences([(record(before), record(after))], ["mean_error"])
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert ours[1:] == pytest.approx((low, high), abs=0.05 * (high - low))
    assert not ours.is_noise
    (few,) = paired_differences([(record(before[:4]), record(before[:4] - 0.1))], ["mean_error"])
    assert few.is_noise


def test_folders_are_pooled_only_where_their_runs_are_alike(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fedrobust.runner.Runner.report", lambda *_: None)  # only to save time
    monkeypatch.chdir(tmp_path)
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
