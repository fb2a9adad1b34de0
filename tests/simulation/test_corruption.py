"""Corrupt users, clipping and robust means, against changes that are worked out by hand."""

import numpy as np
import pytest
import torch
from torch import nn

import fedrobust as fr
from fedrobust.data.corruption import RANDOM_LABELS, add_noise, wrong_labels
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

DATA = random_federation([8, 14, 6, 8, 10, 12, 7, 9, 11, 6])
OWNERS = DATA.users.repeat(DATA.sizes)
ONE_ROUND = {"rounds": 1, "users_per_round": 10, "split": "within"}


def network():
    torch.manual_seed(0)
    return nn.Linear(6, 3)


class Watching(fr.Aggregator):
    def weights(self, cohort):
        self.state["losses"] = cohort.losses
        return cohort.sizes

    def combine(self, updates, weights, cohort):
        self.state.update(updates=updates.copy(), weights=weights)
        return weights @ updates


def watched(data=DATA, **options):
    rule = Watching()
    return rule.state if quietly(data, network(), rule, **ONE_ROUND | options) else None


def change_of(rule, **options):
    result = quietly(DATA, network(), rule, **ONE_ROUND | options)
    return flat(result.model) - flat(network()), result


def test_flipped_labels_are_those_of_the_corrupt_users_training_rows_only():
    settings = ONE_ROUND | {"rounds": 3}
    corrupt = quietly(DATA, network(), "minmax", corrupt="flipped-labels:share=0.3", **settings)
    victims, rows = np.flatnonzero(corrupt.weights["corrupt"]), corrupt.rows("train")
    labels, rows = DATA.labels.copy(), rows[np.isin(OWNERS[rows], victims)]
    labels[rows] = 2 - labels[rows]
    by_hand = quietly(
        fr.Federation.from_arrays(DATA.features, labels, OWNERS), network(), "minmax", **settings
    )
    assert len(victims) == corrupt.summary["corrupt"]["users"] == 3
    assert np.array_equal(flat(corrupt.model), flat(by_hand.model))
    assert np.array_equal(corrupt.users["loss"], by_hand.users["loss"])
    share = by_hand.weights["weight"][victims].sum() / 3
    assert corrupt.summary["corrupt"]["share_of_weight"] == pytest.approx(share)


@pytest.mark.parametrize("kind", ["random-labels", "noisy-inputs"])
def test_only_corrupt_users_change_and_a_later_run_has_clean_data_again(kind):
    features, labels = DATA.features.copy(), DATA.labels.copy()
    vary = {"corrupt": [None, f"{kind}:share=0.3", f"{kind}:share=0"]}
    rules = {"watched": Watching()}
    before, corrupt, after = fr.sweep(
        DATA, network(), rules, vary=vary, progress=False, **ONE_ROUND
    ).results
    assert np.array_equal(flat(before.model), flat(after.model))
    differs = watched(corrupt=f"{kind}:share=0.3")["losses"] != watched()["losses"]
    assert np.array_equal(differs, corrupt.weights["corrupt"])
    assert np.array_equal(DATA.features, features)
    assert np.array_equal(DATA.labels, labels)


def test_random_labels_are_uniform_and_leave_padding_and_noise_has_its_strength():
    random = np.random.default_rng(0)
    wrong = wrong_labels(RANDOM_LABELS, np.tile([2, -100], (9000, 1)), np.array([0, 2, 5]), random)
    assert (wrong[:, 1] == -100).all()
    assert np.bincount(wrong[:, 0]) / 9000 == pytest.approx(
        np.array([1, 0, 1, 0, 0, 1]) / 3, abs=0.02
    )
    features = (random.normal(size=(9000, 2)) * [1, 100]).astype(np.float32)
    add_noise(noisy := features.copy(), 2, random)
    assert (noisy - features).std(axis=0) == pytest.approx([2, 200], rel=0.05)


@pytest.mark.parametrize(("kind", "factor"), [("reversed-updates", -1), ("scaled-updates", 10)])
def test_updates_are_scaled_then_clipped_and_then_combined(kind, factor):
    clean = watched()
    found, result = change_of("fedavg", corrupt=kind)
    rows = clean["updates"] * np.where(result.weights["corrupt"], factor, 1)[:, None]
    assert found == pytest.approx(clean["weights"] @ rows, abs=1e-6)

    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    limit = float(np.median(norms))
    rows = rows * np.minimum(1, limit / norms)
    found, _ = change_of("fedavg", corrupt=kind, clip_updates=limit)
    assert found == pytest.approx(clean["weights"] @ rows, abs=1e-6)

    worse = clean["losses"] > np.median(clean["losses"])
    rule = "superquantile:weighting=equal"
    found, _ = change_of(rule, corrupt=kind, clip_updates=limit, combine="median")
    assert found == pytest.approx(np.median(rows[worse], axis=0), abs=1e-6)


def test_inflated_losses_win_weight_unless_outliers_are_left_out():
    _, result = change_of("superquantile:theta=0.2,weighting=equal", corrupt="inflated-losses")
    assert result.summary["corrupt"] == pytest.approx(
        {"users": 2, "share_of_users": 0.2, "share_of_weight": 1}
    )
    _, result = change_of("superquantile:theta=0.2,outliers=auto", corrupt="inflated-losses")
    assert result.summary["corrupt"]["share_of_weight"] == 0


@pytest.mark.parametrize(
    ("text", "message"), [("typos", "unknown corruption"), ("random-labels:share=2", "from 0 to 1")]
)
def test_a_bad_corruption_is_refused(text, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(DATA, corrupt=text)
