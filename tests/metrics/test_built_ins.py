"""Each built-in metric against scikit-learn, on each user's rows."""

import math
import warnings
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from fedrobust.metrics.catalog import METRICS, built_in, resolve_metrics
from fedrobust.metrics.tally import Tally
from fedrobust.models.tasks import TASKS
from tests.support.metrics import SHAPES, examples, tallied


def macro_auc(sides, scores):
    columns = zip(sides.T, scores.T, strict=True)
    each = [sk.roc_auc_score(y, score) for y, score in columns if 0 < y.sum() < len(y)]
    return np.mean(each) if each else math.nan


def of_classes(outputs, targets):
    if outputs.shape[1:] in ((), (1,)):
        outputs = np.stack([np.zeros(len(outputs)), outputs.ravel()], axis=1)
    scores, true = outputs[targets != -100].astype(np.float64), targets[targets != -100]
    if not len(true):
        return {}
    classes, predicted = np.arange(scores.shape[1]), scores.argmax(axis=1)
    logs, two = torch.tensor(scores).log_softmax(1).numpy(), len(classes) == 2
    margins = scores[:, 1] - scores[:, 0]
    ranked = 1 / (1 + np.exp(-margins)) if two else scores
    average = "binary" if two else "macro"
    return {
        "error": sk.zero_one_loss(true, predicted),
        "accuracy": sk.accuracy_score(true, predicted),
        "balanced_error": 1 - sk.balanced_accuracy_score(true, predicted),
        "f1": sk.f1_score(true, predicted, average=average, zero_division=np.nan),
        "auc": macro_auc(true[:, None], margins[:, None])
        if two
        else macro_auc(true[:, None] == classes, logs),
        "top_1": sk.top_k_accuracy_score(true, ranked, k=1, labels=classes),
        "top_2": sk.top_k_accuracy_score(true, ranked, k=2, labels=classes),
        "perplexity": math.exp(sk.log_loss(true, np.exp(logs), labels=classes)),
    }


def of_labels(outputs, targets):
    columns = list(zip(targets.T, (outputs > 0).T, strict=True))
    average = "macro" if len(columns) > 1 else "binary"
    return {
        "error": sk.hamming_loss(targets, outputs > 0),
        "accuracy": 1 - sk.hamming_loss(targets, outputs > 0),
        "balanced_error": 1 - np.mean([sk.balanced_accuracy_score(*it) for it in columns]),
        "f1": sk.f1_score(targets, outputs > 0, average=average, zero_division=np.nan),
        "auc": macro_auc(targets, outputs),
    }


def of_amounts(outputs, targets):
    return {
        "error": sk.mean_absolute_error(targets, outputs),
        "rmse": sk.root_mean_squared_error(targets, outputs),
    }


ORACLES = {"multilabel": of_labels, "regression": of_amounts}


def suited(kind):
    texts = [name for name in METRICS if name != "top_k"] + ["top1", "top2"]
    return [metric for metric in map(built_in, texts) if kind in metric.tasks]


@pytest.mark.parametrize(("kind", "shape"), [(k, it) for k in SHAPES for it in SHAPES[k]])
@settings(max_examples=6)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    seed=st.integers(0, 1000),
    cuts=st.lists(st.integers(0, 30), max_size=4),
    pending=st.sampled_from([0, 300, 1 << 20]),
)
def test_each_metric_equals_scikit_learns_whatever_the_chunks(
    kind, shape, sizes, seed, cuts, pending
):
    outputs, targets = examples(kind, shape, sum(sizes), seed)
    with mock.patch("fedrobust.metrics.tally.PENDING_BYTES", pending):
        found = tallied(suited(kind), kind, outputs, targets, sizes, cuts)
    for user, (start, end) in enumerate(pairwise(np.cumsum([0, *sizes]))):
        with warnings.catch_warnings(action="ignore"):
            expected = ORACLES.get(kind, of_classes)(outputs[start:end], targets[start:end])
        for name, values in found.items():
            wanted = pytest.approx(expected.get(name, math.nan), rel=1e-5, nan_ok=True)
            assert values[user] == wanted, name


@pytest.mark.parametrize("kind", SHAPES)
def test_one_users_value_is_their_share_of_all_values(kind):
    outputs, targets = map(torch.tensor, examples(kind, SHAPES[kind][-1], 20, 0))
    for metric in suited(kind):
        rows = metric.statistics(outputs, targets, TASKS[kind]()).numpy()
        alone = [metric.value(rows[:12]), math.nan, metric.value(rows[12:]), math.nan]
        np.testing.assert_equal(metric.values(rows, np.array([12, 0, 8, 0])), alone)


def test_the_error_is_exactly_wrong_over_counted():
    outputs, targets = np.ones(8, np.float32), np.array([0, 1, 1, 1, 1, 1, 1, -100])
    found = tallied([built_in("error")], "classification", outputs, targets, [8])
    assert found["error"].tolist() == [1 / 7]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("kind", "shape"), [(k, it) for k in SHAPES for it in SHAPES[k]])
def test_outputs_that_are_not_finite_get_the_worst_value_and_not_undefined(kind, shape, value):
    outputs, targets = examples(kind, shape, 30, 0)
    found = tallied(suited(kind), kind, np.full_like(outputs, value), targets, [30])
    for metric in suited(kind):
        is_share = metric.is_share and kind != "regression"
        worst = float(not metric.higher_is_better) if is_share else math.inf
        assert found[metric.name][0] == worst, metric.name


def test_a_class_may_be_ruled_out():
    outputs = np.array([[0, -math.inf, -9], [-math.inf, 0, -9]], np.float32)
    found = tallied(suited("classification"), "classification", outputs, np.array([0, 1]), [2])
    assert (found["error"], found["auc"], found["f1"]) == (0, 1, 1)
    assert found["perplexity"] == pytest.approx(1, abs=1e-3)


def test_confident_outputs_are_still_ranked():
    outputs = np.array([[0, 50], [0, 60]], np.float32)
    assert tallied([built_in("auc")], "classification", outputs, np.array([0, 1]), [2])["auc"] == 1


def test_rows_do_not_grow_with_the_vocabulary():
    outputs, targets = torch.zeros(2, 3, 50_000), torch.zeros(2, 3, dtype=torch.long)
    for metric in suited("sequence"):
        assert metric.statistics(outputs, targets, TASKS["sequence"]()).nbytes <= 48


def test_complete_users_are_finished_early_and_rounded_outputs_are_widened(monkeypatch):
    held = []

    def spy(outputs, targets):
        held.append(outputs.dtype)
        return outputs.sum()

    metrics = resolve_metrics(["error", spy], "classification", 3)
    held.clear()
    monkeypatch.setattr("fedrobust.metrics.tally.PENDING_BYTES", 100)
    tally = Tally(metrics, TASKS["classification"](), np.array([2, 3, 4]))
    tally.add(torch.ones(7, 3, dtype=torch.bfloat16), torch.zeros(7, dtype=torch.long))
    assert held == [torch.float32] * 2
    tally.add(torch.ones(2, 3, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.long))
    assert tally.finish()["spy"].tolist() == [6, 9, 12]
