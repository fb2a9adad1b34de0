"""Privacy, corruption, groups and personal models in the tables."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.cli.tables import print_outcome
from fedrobust.report import figures, page, tables
from fedrobust.report.study import read_study
from fedrobust.results import notebook, rows
from fedrobust.results.measures import measures_of
from fedrobust.results.notes import privacy_note
from tests.report.test_metrics import made_up, scores, study_of
from tests.support.data import random_federation

GROUPS = np.array(["=1+1", "<b>[red]x</b>", "007", "\x1b[2J"])
STRATEGIES = {
    "attacked": "fedavg:corrupt=random-labels",
    "clean": "fedavg",
    "tuned": "fedavg:finetune_epochs=1,finetune_lr=0.5",
    "private": "fedavg:dp_noise=1",
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder, plain = tmp_path_factory.mktemp("robustness"), random_federation([8, 12] * 10)
    users = plain.users.repeat(plain.sizes)
    data = fr.Federation.from_arrays(
        plain.features, plain.labels, users, user_groups=GROUPS[users % 4]
    )
    with pytest.MonkeyPatch.context() as patch:  # only to save time
        patch.setattr(page, "FIGURES", {})
        patch.setattr("fedrobust.training.paths.select._fused_path", Mock(side_effect=ImportError))
        # It takes seconds to import the accountant, which has tests of its own.
        patch.setattr("fedrobust.privacy.accounting.Mechanism.epsilon", lambda *_: 1.2301)
        options = {"rounds": 2, "users_per_round": 10, "dp_delta": 1e-5, "progress": False}
        outcome = fr.sweep(data, "linear", STRATEGIES, scaling="none", out=folder, **options)
        fr.report(folder)
    results = {it.summary["strategy"]: it for it in outcome.results}
    study = read_study([folder])
    return SimpleNamespace(folder=folder, outcome=outcome, study=study, **results)


@pytest.fixture
def views(sweep, capsys, monkeypatch):
    monkeypatch.setattr(notebook, "histogram", lambda *_: None)
    monkeypatch.setattr(notebook, "rendered", lambda *_: b"")
    print_outcome(sweep.outcome, sweep.folder)
    files = ("report.html", "tables.md", "tables.tex")
    found = {name: (sweep.folder / name).read_text() for name in files}
    return found | {"terminal": capsys.readouterr().out, "notebook": sweep.outcome._repr_html_()}


def of_test_users(result, column):
    return result.users[column][result.users["split"] == "test"]


def test_every_view_has_the_guarantee_wherever_it_names_the_run(views):
    for name, text in views.items():
        guarantee = "(ε=1.24, δ=1e-05)"
        if name == "tables.tex":
            guarantee = r"($\varepsilon$=1.24, $\delta$=1e-05)"
        assert text.count("private") == text.count(f"private {guarantee}") > 1, name
        assert text.count("do not provide it") == 1, name
        for words in ("tuned, shared model", "held-out rows", "worst group", "random-labels"):
            assert words in text, name


@pytest.mark.parametrize(
    ("spent", "shown"),
    [([5.0], "5"), ([0.1], "0.1"), ([1.0, 2.0001], "2.01"), ([1234.0], "1240"), ([np.inf], "inf")],
)
def test_the_largest_epsilon_is_rounded_up(spent, shown):
    runs = [{"privacy": {"epsilon": it, "delta": 1 / 3e5, "secret_noise": True}} for it in spent]
    assert rows.shown_name("a", runs) == f"a (ε={shown}, δ=3.34e-06)"
    assert not privacy_note({"a": runs})


def test_groups_names_stay_text(views):
    for name in ("report.html", "notebook"):
        assert "<td>&lt;b&gt;[red]x&lt;/b&gt;</td>" in views[name]
        assert "<td>007</td>" in views[name]
    assert r"| \=1+1 |" in views["tables.md"]
    assert "<b>[red]x</b>" in views["terminal"]
    assert "\x1b[2J" not in views["terminal"]


def test_groups_and_the_shared_model_match_the_users_scores(sweep):
    table, groups = tables.groups_table(sweep.study), of_test_users(sweep.tuned, "group")
    main = {row[0]: row[2] for row in tables.metric_table(sweep.study, sweep.study.leading).rows}
    gaps = {row[0]: row[2] for row in tables.differences_table(sweep.study).rows}
    sites = tables.sites_table(sweep.study, sweep.study.leading)
    clean = 100 * of_test_users(sweep.clean, "error").mean()
    for name, column in (("tuned", "error"), ("tuned, shared model", "global_error")):
        errors = 100 * of_test_users(sweep.tuned, column)
        means = {group: errors[groups == group].mean() for group in GROUPS}
        worst = max(means, key=means.get)
        wanted = {key: f"{it:.2f}" for key, it in (means | {"worst group": means[worst]}).items()}
        cells = {row[0]: row[table.head.index(name)] for row in table.rows}
        assert means[cells.pop("which is")] == pytest.approx(means[worst])
        assert cells == wanted
        assert main[name] == sites.rows[-2][sites.head.index(name)] == f"{errors.mean():.2f}"
        assert float(gaps[name]) == pytest.approx(errors.mean() - clean, abs=0.01)
    assert main["tuned"] != main["tuned, shared model"]


def test_many_groups_keep_the_worst_with_the_worst_last():
    def run(seed, values):
        groups = {
            f"g{number}": scores({"error": np.zeros(1), "auc": np.array([value])})["metrics"]
            for number, value in enumerate(values)
        }
        return made_up("fedavg", seed, auc=[0.7]).summary | {"groups": groups}

    values = np.r_[np.nan, np.linspace(0.5, 0.98, 25)]
    runs = [run(0, values), run(1, values), run(2, np.r_[values[:-1], 0.2])]
    measure = measures_of(runs)[0]
    head, found, totals = rows.group_rows({"fedavg": runs}, measure)
    assert head == ["worst 20 of 26 groups", "users", "fedavg"]
    assert (len(found), [row[0] for row in found[-2:]]) == (20, ["g2", "g1"])
    assert [row[2] for row in totals] == [measure.unit.spread([0.5, 0.5, 0.2]), "g1 (in 2 of 3)"]


def test_corrupt_users_are_counted_and_crossed(sweep):
    tally = sweep.attacked.weights
    corrupt, seen = tally["corrupt"] == 1, tally["rounds"] > 0
    share = 100 * tally["weight"][corrupt].sum() / tally["weight"].sum()
    cells = [str(corrupt.sum()), f"{100 * corrupt.mean():.2f}", f"{share:.2f}"]
    assert tables.corruption_table(sweep.study).rows == [["attacked", "1", "random-labels", *cells]]
    attacked, clean, *_ = figures.weights(sweep.study).axes
    assert sorted(attacked.lines[1].get_xdata()) == sorted(tally["examples"][corrupt & seen]) != []
    assert len(clean.lines) == 1


def test_a_rule_is_compared_with_a_fedavg_that_is_as_corrupt(tmp_path):
    def run(name, rule, corrupt, **settings):
        result = made_up(rule, error=[0.1])
        result.users["strategy"] = np.array([name])
        result.summary["settings"] |= {"corrupt": corrupt, **settings}
        result.summary |= {"strategy": name} | ({"corrupt": {}} if corrupt else {})
        return result

    study = study_of(
        tmp_path,
        run("attacked", "fedavg", "random-labels"),
        run("clean", "fedavg", None),
        run("a", "minmax", "random-labels"),
        run("b", "minmax", "random-labels", clip_updates=1),
        run("c", "minmax", None),
    )
    assert study.baseline == "clean"
    against = [study.baseline_for(name) for name in ("attacked", "a", "b", "c")]
    assert against == ["clean", "attacked", "attacked", "clean"]


def test_the_constant_is_that_of_a_clean_run():
    clean = made_up("fedavg", error=[0.1]).summary
    attacked = clean | {"corrupt": {}, "constant": scores({"error": np.ones(1)})}
    for first, second in ((clean, attacked), (attacked, clean)):
        assert rows.constants({"a": [first], "b": [second]}) == {rows.CONSTANT: [clean["constant"]]}
