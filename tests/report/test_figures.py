"""What each figure plots, against the results of the runs that it shows."""

from dataclasses import replace

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.report import figures
from fedrobust.report.study import read_study
from tests.support.data import random_federation

NAMES = ["fedavg", "superquantile:theta=0.2", "superquantile:theta=0.7"]
DATA = random_federation([8, 15, 40] * 20)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    options = {"rounds": 4, "users_per_round": 6, "evaluate_every": 2, "progress": False}
    return folder, fr.sweep(DATA, "linear", NAMES, seeds=[1, 2], out=folder, **options).results


@pytest.fixture
def study(sweep):
    return read_study([sweep[0]])


@pytest.fixture
def runs(sweep):
    """By strategy and seed."""
    return [[it for it in sweep[1] if it.summary["strategy"] == name] for name in NAMES]


def of_test_users(runs, column):
    """By strategy, seed and test user."""
    return np.array([[it.users[column][it.users["split"] == "test"] for it in own] for own in runs])


@pytest.fixture
def errors(runs):
    return 100 * of_test_users(runs, "error")


def assert_dots(line, x, y):
    """In any order."""
    drawn, wanted = line.get_xydata().round(5), np.c_[x.ravel(), y.ravel()].round(5)
    assert np.array(sorted(drawn.tolist())) == pytest.approx(
        np.array(sorted(wanted.tolist())), abs=1e-4
    )


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def test_histograms_count_every_test_user_of_every_seed(study, errors):
    for panel, name, own in zip(figures.histograms(study).axes, NAMES, errors, strict=True):
        counts, edges, _ = panel.patches[0].get_data()
        assert (panel.get_title("left"), counts.sum()) == (name, 60)
        assert counts.tolist() == np.histogram(own, edges)[0].tolist()
        dashed = [line.get_xdata()[0] for line in panel.lines]
        assert dashed == pytest.approx(np.percentile(own, [10, 90], axis=1).mean(axis=1))
        assert f"mean {own.mean():.2f}" in panel.texts[0].get_text()


def test_quantiles_are_means_over_seeds_and_differences_from_fedavg(study, errors):
    figure = figures.quantiles(study)
    absolute, relative = (np.array([it.get_ydata() for it in axes.lines]) for axes in figure.axes)
    levels = figure.axes[0].lines[0].get_xdata()
    wanted = np.percentile(errors, levels, axis=2).mean(axis=2).T
    assert absolute == pytest.approx(wanted)
    assert relative == pytest.approx(wanted - wanted[0])
    assert legend(figure) == NAMES


def test_the_tradeoff_sets_each_mean_against_its_tail(study, errors):
    figure, means = figures.tradeoff(study), errors.mean(axis=2)
    tails = np.percentile(errors, 90, axis=2), np.sort(errors)[:, :, -3:].mean(axis=2)
    for panel, tail in zip(figure.axes, tails, strict=True):
        points = np.c_[means.mean(axis=1), tail.mean(axis=1)]
        assert np.vstack([it[0].get_xydata() for it in panel.containers]) == pytest.approx(points)
        heights = [np.ptp(it[2][1].get_segments()[0][:, 1]) for it in panel.containers]
        assert heights == pytest.approx(2 * tail.std(axis=1, ddof=1))
        assert panel.lines[-1].get_xydata() == pytest.approx(points[1:])  # joins the two thetas
    assert legend(figure) == NAMES


def test_gains_pair_each_user_with_themselves_under_fedavg(study, errors):
    for panel, own in zip(figures.gains(study).axes, errors[1:], strict=True):
        change = own - errors[0]
        assert_dots(panel.lines[0], errors[0], change)
        shares = f"{np.mean(change < 0):.0%} gain\n{np.mean(change > 0):.0%} lose"
        assert panel.texts[0].get_text() == shares


def test_the_curves_by_round_end_at_the_final_errors(study, runs, errors):
    finals = errors.mean(axis=2), np.percentile(errors, 90, axis=2)
    for panel, key, final in zip(figures.rounds(study).axes, ("mean", "p90"), finals, strict=True):
        for line, own, last in zip(panel.lines, runs, final, strict=True):
            halfway = np.mean([100 * it.history[f"test_{key}_error"][1] for it in own])
            assert line.get_xydata() == pytest.approx(np.array([[2, halfway], [4, last.mean()]]))


def test_errors_are_grouped_by_size(study, runs, errors):
    sizes, (means, tails) = of_test_users(runs, "examples")[0], figures.sizes(study).axes
    for mean, tail, own in zip(means.lines, tails.lines, errors, strict=True):
        groups = [own[sizes == size] for size in (8, 15, 40)]
        assert list(mean.get_xdata()) == list(tail.get_xdata()) == [8, 15, 40]
        assert mean.get_ydata() == pytest.approx([group.mean() for group in groups])
        assert tail.get_ydata() == pytest.approx([np.percentile(group, 90) for group in groups])


def test_weights_are_per_round_drawn_and_relative_to_an_equal_share(study, runs):
    for panel, (first, _) in zip(figures.weights(study).axes, runs, strict=True):
        drawn = first.weights["rounds"] > 0
        per_round = first.weights["weight"][drawn] / first.weights["rounds"][drawn]
        assert_dots(panel.lines[0], DATA.sizes[first.weights["user"][drawn]], 6 * per_round)


def test_the_worst_users_images_stand_side_by_side_under_their_ids(study):
    random = np.random.default_rng(0)
    images = {str(user): random.integers(256, size=(2, 1, 3, 3)) for user in DATA.users}
    panels = figures.images(replace(study, images=images)).axes
    for panel in panels:
        left, right = images[panel.get_ylabel()][:, 0]
        assert np.array_equal(panel.images[0].get_array(), np.hstack([left, right]))
    errors = dict(zip(study.first.users, study.first.values["error"], strict=True))
    shown = [errors[panel.get_ylabel()] for panel in panels]
    assert shown == sorted(errors.values(), reverse=True)[: len(shown)]
    assert figures.images(study) is None
