"""Reports, terminal tables and the notebook view of made-up runs with several metrics."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from fedrobust.cli.tables import print_outcome
from fedrobust.metrics.catalog import built_in
from fedrobust.metrics.summary import error_statistics, metric_statistics
from fedrobust.report import figures, page, tables
from fedrobust.report.study import read_study
from fedrobust.results.csv_files import write_csv
from fedrobust.results.notebook import as_html
from fedrobust.results.rows import headline

pytestmark = pytest.mark.filterwarnings("error")


def scores(columns):
    metrics = {name: metric_statistics(it, built_in(name)) for name, it in columns.items()}
    return error_statistics(columns["error"]) | {"metrics": metrics}


def made_up(strategy, seed=0, **given):
    """A run with these values of its test users. The first metric leads. A constant gets 0.5."""
    columns = {name: np.array(values, float) for name, values in given.items()}
    ids = np.array([f"u{user:02}" for user in range(len(next(iter(columns.values()))))])
    columns.setdefault("error", np.linspace(0.1, 0.3, len(ids)))
    theirs = {name: np.where(np.isnan(it), np.nan, 0.5) for name, it in columns.items()}
    constant = scores(theirs)
    if len(ids) < 20:
        constant["by_user"] = {
            name: {user: None if math.isnan(x) else x for user, x in zip(ids, it, strict=True)}
            for name, it in theirs.items()
        }
    summary = scores(columns) | {
        "strategy": strategy,
        "aggregator": "fedavg:weighting=size" if strategy == "fedavg" else strategy,
        "seed": seed,
        "metric": next(iter(given)),
        "constant": constant,
        "dataset": "made-up",
        "task": "classification",
        "settings": {"seed": seed, "split": "users", "proximal_mu": 0},
        "rounds": 1,
        "seconds_per_round": 1,
        "users_failed": 0,
    }
    users = {
        "strategy": np.full(len(ids), strategy),
        "seed": np.full(len(ids), seed),
        "user": ids,
        "split": np.full(len(ids), "test"),
        "examples": 10 + 10 * (np.arange(len(ids)) % 2),
        "loss": np.ones(len(ids)),
        "error": columns["error"],
    }
    return SimpleNamespace(summary=summary, users=users | columns)


def saved(folder, results):
    runs = [it.summary | {"folder": f"runs/{number}"} for number, it in enumerate(results)]
    for run in runs:
        (folder / run["folder"]).mkdir(parents=True)
        name, history = run["metric"], {"dataset": np.array(["made-up"])}
        for key in ("mean", "tail"):
            history[f"test_{key}_{name}"] = np.array([run["metrics"][name][key]], float)
        write_csv(folder / run["folder"] / "history.csv", [history])
    facts = {"format": 2, "dataset": "made-up", "model": "linear", "versions": {}, "failed": []}
    (folder / "summary.json").write_text(json.dumps(facts | {"runs": runs}, allow_nan=False))
    write_csv(folder / "users.csv", [it.users for it in results])
    return folder


def study_of(folder, *results):
    return read_study([saved(folder, results)])


def printed(capsys, *results):
    print_outcome(SimpleNamespace(results=results, failures=[]), "folder")
    return " ".join(capsys.readouterr().out.split())


@pytest.fixture
def auc():
    """By strategy, seed and user. The first three users have none, and the others gain."""
    random = np.random.default_rng(0)
    values = random.uniform(0.6, 0.9, (3, 33))
    values[:, :3] = np.nan
    return np.array([values, values + random.uniform(-0.01, 0.05, values.shape)])


@pytest.fixture
def results(auc):
    names = "fedavg", "tilted"
    return [made_up(names[it], seed, auc=auc[it, seed]) for it, seed in np.ndindex(2, 3)]


def test_tables_follow_the_leading_metric_with_its_tail_at_the_bad_end(
    tmp_path, auc, results, capsys
):
    study, defined = study_of(tmp_path, *results), 100 * auc[..., 3:]
    leading, differences, errors = tables.leading_tables(study)
    assert (leading.title, errors.title) == ("Test auc in %", "Test error in %")
    p10, p90 = np.percentile(defined, [10, 90], axis=2)
    mean, worst = defined.mean(axis=2), np.sort(defined)[..., :3].mean(axis=2)
    cells = [f"{it[1].mean():.2f}±{it[1].std(ddof=1):.2f}" for it in (mean, p10, p90, worst)]
    assert leading.rows[1] == ["tilted", "3", *cells, "3"]
    assert leading.rows[2] == ["constant prediction", "3", *["50.00±0.00"] * 4, "3"]
    assert (leading.head[-1], errors.head[-1]) == ("undefined", "worst 10%")

    assert differences.head[2:5] == ["mean", "p10", "worst 10%"]
    assert differences.note.startswith("Positive is better")
    for cell, (before, after) in zip(differences.rows[0][2:], (mean, p10, worst), strict=False):
        low, high = stats.ttest_rel(after, before).confidence_interval()
        assert cell.startswith(f"{(after - before).mean():+.2f} [{low:+.2f}, {high:+.2f}]")
    better = (defined[1] > defined[0]).mean()
    assert differences.rows[0][-1] == f"{better:.0%} / {1 - better:.0%}"

    assert tables.worst_users_table(study).rows[1][1:] == [
        f"{it:.2f}" for it in sorted(defined[0, 0])[:8]
    ]
    assert tables.warnings_of(study) == [
        "auc is undefined for 3 of the test users, who are left out"
    ]
    text = printed(capsys, *results)
    assert " ".join(["tilted", *cells, "3"]) in text
    assert text.index("auc in % on 33 unseen users") < text.index("error in % on 33")
    assert headline(results[0].summary) == (
        f"mean auc {mean[0, 0]:.2f}%, p10 {p10[0, 0]:.2f}%, undefined for 3"
    )


def test_figures_follow_the_leading_metric(tmp_path, auc, results):
    study, defined = study_of(tmp_path, *results), 100 * auc[..., 3:]
    mean, p10 = defined.mean(axis=(1, 2)), np.percentile(defined, 10, axis=2).mean(axis=1)
    for panel in figures.histograms(study).axes:
        assert panel.patches[0].get_data().values.sum() == 90
        assert panel.texts[0].get_text().endswith("9 of 99 undefined")
    assert [it.get_ydata()[9] for it in figures.quantiles(study).axes[0].lines] == pytest.approx(
        p10
    )
    panel = figures.tradeoff(study).axes[0]
    assert panel.get_ylabel() == "p10 auc in %"
    points = np.vstack([it[0].get_xydata() for it in panel.containers])
    assert points == pytest.approx(np.c_[mean, p10])
    assert [it.get_ydata()[0] for it in figures.rounds(study).axes[1].lines] == pytest.approx(p10)
    gains = figures.gains(study)
    assert gains.axes[0].texts[0].get_text().startswith(f"{(defined[1] > defined[0]).mean():.0%} g")
    assert "undefined for 3" in gains.get_suptitle()
    tails = [np.percentile(defined[0, :, start::2], 10) for start in (1, 0)]
    assert figures.sizes(study).axes[1].lines[0].get_ydata() == pytest.approx(tails)


def test_a_constants_single_bar_does_not_flatten_the_histograms(tmp_path, results):
    study = study_of(tmp_path, results[0], made_up("constant", auc=[0.5] * 33))
    ours, _ = figures.histograms(study).axes
    assert ours.patches[0].get_data().values.max() < ours.get_ylim()[1] < 20


def test_every_metric_has_a_table_of_few_sites(tmp_path, capsys):
    run = made_up("fedavg", auc=[0.4, np.nan, 0.2], perplexity=[3, 12, 6])
    found = tables.leading_tables(study := study_of(tmp_path, run))
    titles = [it.title for it in found if "each site" in it.title]
    assert titles == [f"Test {it} at each site" for it in ("auc in %", "perplexity", "error in %")]
    assert found[0].rows == [
        ["u00", "40.00", "50.00"],
        ["u01", "undefined", "undefined"],
        ["u02", "20.00", "50.00"],
        ["mean", "30.00", "50.00"],
        ["worst", "20.00", "50.00"],
        ["undefined", "1", "1"],
    ]
    assert found[2].rows[-1] == ["worst", "12.000", "0.500"]
    assert tables.worst_users_table(study).head == ["user", "u02", "u00"]
    text, html = printed(capsys, run), as_html([run], [])
    for row in found[0].rows + found[2].rows:
        assert " ".join(row) in text
        assert "".join(f"<td>{cell}</td>" for cell in row) in html
    verdict = "fedavg is no better than a constant prediction: its auc in % is 30.00"
    assert verdict in text
    assert verdict in html


@pytest.mark.parametrize(
    ("users", "reference", "other"),
    [(25, np.nan, np.nan), (3, np.nan, 2), (25, 2, np.nan), (25, np.inf, 1e200)],
)
def test_a_metric_without_values_breaks_nothing(tmp_path, capsys, users, reference, other):
    results = [
        made_up(name, seed, perplexity=[value] * users)
        for name, value in (("fedavg", reference), ("tilted", other))
        for seed in (0, 1)
    ]
    page.write_report(study_of(tmp_path, *results), tmp_path)
    lines = (tmp_path / "report.html").read_text().splitlines()
    text = " ".join([*(it for it in lines if "<img" not in it), printed(capsys, *results)])
    assert "nan" not in text
    assert ("undefined" in text) == (reference != np.inf)


def test_a_joint_report_uses_the_metrics_that_its_folders_share(tmp_path):
    a = saved(tmp_path / "a", [made_up("fedavg", auc=[0.7] * 3, f1=[0.6] * 3)])
    b = saved(tmp_path / "b", [made_up("tilted", f1=[0.8] * 3, top_5=[1] * 3)])
    c = saved(tmp_path / "c", [made_up("afl", error=[0.1] * 3)])
    assert [it.name for it in read_study([a, b]).measures] == ["f1", "error"]
    assert [it.name for it in read_study([a, b, c]).measures] == ["error"]
    assert tables.differences_table(read_study([a, b])).rows[0][2] == "+20.00"


def test_baselines_are_rows_but_not_the_reference(tmp_path, capsys):
    levels = {"constant": 0.5, "local": 0.4, "central": 0.9, "tilted": 0.8}
    results = [made_up(name, auc=[level] * 3) for name, level in levels.items()]
    results[-1].summary["attacks"] = {"fgsm": error_statistics(np.array([0.7]))}
    study = study_of(tmp_path, *results)
    assert study.baseline == "tilted"
    assert [line.split()[0] for line in tables.warnings_of(study)] == ["local"]
    found = [*tables.leading_tables(study), tables.worst_users_table(study)]
    assert "constant prediction" not in str(found)
    assert found[-2].title == "Test error in % under fgsm"
    assert [row[:3] for row in found[-2].rows] == [
        ["constant", "1", "20.00"],
        ["tilted", "1", "70.00"],
    ]
    text = printed(capsys, *results)
    assert text.count("constant prediction") == 1  # in the warning about `local`
    assert "error in % under fgsm" in text
    assert study_of(tmp_path / "alone", *results[:2]).baseline == "constant"
