"""Which metrics a run gets, and users' own."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from ray import cloudpickle
from sklearn import metrics as sk
from torch import nn

from fedrobust.errors import FedrobustError, InputError
from fedrobust.metrics.base import Metric
from fedrobust.metrics.catalog import METRICS, built_in, built_in_text, resolve_metrics
from tests.support.metrics import SHAPES, examples, tallied


def names(*arguments):
    return [metric.name for metric in resolve_metrics(*arguments)]


def with_attributes(function, **attributes):
    vars(function).update(attributes)
    return function


class Largest(Metric):
    name, higher_is_better = "largest", False

    def statistics(self, outputs, targets, task):
        return outputs

    def value(self, rows):
        return rows.max()


def test_the_first_leads_and_the_error_is_always_there():
    given = ["AUC", "top-3", "top5", "top_k:k=2", "balanced-error", Largest]
    expected = ["auc", "top_3", "top_5", "top_2", "balanced_error", "largest", "error"]
    assert names(given, "classification", 9) == expected
    assert names(["f1", "error", "auc"], "multilabel", 2) == ["f1", "error", "auc"]
    assert names("rmse", "regression", 1) == ["rmse", "error"]
    assert names([], "sequence", 9) == ["error"]
    assert names(None, "sequence", 9) == ["error", "perplexity"]
    for kind, is_share in [("regression", False), ("classification", True)]:
        assert resolve_metrics(None, kind, 2)[0].is_share is is_share


@pytest.mark.parametrize(
    ("counts", "imbalanced"),
    [
        ([10, 19], False),
        ([10, 20], True),
        ([10, 0, 10], False),
        ([30], False),
        ([1] * 19 + [2], True),
        ([1] * 20 + [19], False),
        ([1] * 20 + [20], True),
        ([40] * 10 + [3] * 52, False),
    ],
)
def test_imbalanced_classes_get_more_metrics(counts, imbalanced):
    labels = np.arange(len(counts)).repeat(counts)
    extra = ["balanced_error", "auc"] if imbalanced else []
    assert names(None, "classification", len(counts), labels) == ["error", *extra]


def test_a_rare_label_gets_more_metrics():
    for positives, count in [(1, 3), (2, 1), (4, 1), (5, 3)]:
        labels = np.arange(6)[:, None] < [3, positives]
        assert len(names(None, "multilabel", 2, labels)) == count


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["acu"], "unknown metric 'acu'; choose from error"),
        (["rmse"], "rmse does not suit a classification task; choose from error, accuracy"),
        (["top5", "top_k"], "two metrics are named top_5"),
        (["top0"], "at least 1"),
        (["auc:k=2"], "its parameters are: none"),
        ([3], "a metric must be a name"),
        ([with_attributes(lambda o, t: 0, name="loss")], "cannot be named loss"),
        ([with_attributes(lambda o, t: 0, name="error")], "cannot be named error"),
        ([with_attributes(lambda o, t: 0, name="=1+1")], "letters, digits"),
        ([lambda o, t: o.mean()], "set its `higher_is_better` attribute"),
        ([lambda o, t: o.nothing], r"metric_1 fails on .* \(examples, 3\): AttributeError"),
        ([lambda o: 0], "fails on outputs .*: TypeError"),
        ([lambda o, t: o.argmax(1) == t], "one number for a user"),
        ([lambda o, t: "good"], "must return a number; got str"),
        ([sk.f1_score], "f1_score fails on outputs .*: ValueError"),
        ([type("Vague", (Largest,), {"higher_is_better": None})], "higher_is_better"),
        ([type("Short", (Largest,), {"statistics": lambda *it: torch.ones(1)})], "a row for each"),
        ([Metric], "has no method statistics, value"),
    ],
)
def test_a_bad_metric_gets_one_line(given, message):
    with pytest.raises(InputError, match=message) as caught:
        resolve_metrics(given, "classification", 3)
    assert "\n" not in str(caught.value)


def test_a_function_must_suit_the_shape_that_the_model_gives():
    given = [nn.BCEWithLogitsLoss()]
    assert resolve_metrics(given, "classification", 2, shape=(1,))[0].name == "BCEWithLogitsLoss"
    with pytest.raises(InputError, match=r"fails on outputs of shape \(examples, 2\)"):
        resolve_metrics(given, "classification", 2, shape=(2,))


def test_built_ins_travel_as_text_and_no_file_is_loaded(tmp_path):
    for metric in map(built_in, [*METRICS, "top7"]):
        again = built_in(built_in_text(metric))
        assert (type(again), again.name) == (type(metric), metric.name)
    assert built_in_text(Largest()) is None
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="unknown metric"):
        built_in(f"{tmp_path}/own.py:f")


def test_functions_from_a_file_are_named_and_survive_pickling(tmp_path):
    (tmp_path / "own.py").write_text(
        "def power(outputs, targets, p=1): return (outputs - targets).abs().pow(p).sum()\n"
        "gain = lambda outputs, targets: -power(outputs, targets)\n"
    )
    given = [f"{tmp_path}/own.py:power:p=3", f"{tmp_path}/own.py:gain", lambda o, t: None, Largest]
    metrics = pickle.loads(cloudpickle.dumps(resolve_metrics(given, "regression", 1)))
    assert [it.higher_is_better for it in metrics[:2]] == [False, True]
    found = tallied(metrics, "regression", np.float32([1, 2]), np.float32([0, 0]), [2])
    expected = {"power": [9], "gain": [-3], "metric_3": [math.nan], "largest": [2], "error": [1.5]}
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(("kind", "shape"), [(k, it) for k in SHAPES for it in SHAPES[k]])
def test_a_function_gets_each_users_tensors_like_a_loss(kind, shape):
    calls = []

    def spy(outputs, targets):
        calls.append((outputs, targets))

    metrics = resolve_metrics(["error", spy], kind, shape[-1] if shape else 1)
    calls.clear()
    outputs, targets = examples(kind, shape, 20, 1)
    tallied(metrics, kind, outputs, targets, [8, 12], cuts=[3, 11])
    for rows, call in zip([slice(8), slice(8, 20)], calls, strict=True):
        kept = (targets[rows] != -100).reshape(len(targets[rows]), -1).any(axis=1)
        kept |= kind == "regression"
        expected = torch.tensor(outputs[rows][kept]), torch.tensor(targets[rows][kept])
        if outputs.size == targets.size:
            expected = expected[0], expected[1].float().view(expected[0].shape)
        torch.testing.assert_close(call, expected)


@pytest.mark.parametrize(
    ("function", "kind", "width", "higher"),
    [
        (lambda o, t: (o.argmax(1) == t).float().mean(), "classification", 2, True),
        (lambda o, t: ((o > 0) != t).float().mean(), "classification", 2, False),
        (nn.CrossEntropyLoss(), "classification", 62, False),
        (nn.BCEWithLogitsLoss(), "classification", 2, False),
        (lambda o, t: (o.argmax(2) == t).all(1).float().mean(), "sequence", 50_000, True),
        (sk.matthews_corrcoef, "classification", 4, True),
        (sk.log_loss, "classification", 4, False),
        (sk.average_precision_score, "multilabel", 3, True),
        (sk.r2_score, "regression", 1, True),
        (sk.mean_squared_log_error, "regression", 2, False),
        (with_attributes(lambda o, t: o.mean(), higher_is_better=True), "regression", 1, True),
    ],
)
def test_a_functions_direction_is_found(function, kind, width, higher):
    assert resolve_metrics([function], kind, width)[0].higher_is_better is higher


@pytest.mark.parametrize(
    ("function", "text", "kind", "shape"),
    [
        (sk.roc_auc_score, "auc", "classification", (2,)),
        (sk.roc_auc_score, "auc", "classification", (1,)),
        (partial(sk.f1_score, average="macro"), "f1", "classification", (5,)),
        (sk.accuracy_score, "accuracy", "sequence", (4, 5)),
        (sk.hamming_loss, "error", "multilabel", (3,)),
        (sk.root_mean_squared_error, "rmse", "regression", (3,)),
    ],
)
def test_scikit_learns_functions_work_as_they_are(function, text, kind, shape, recwarn):
    metrics = resolve_metrics([function, text], kind, shape[-1])
    found = tallied(metrics, kind, *examples(kind, shape, 30, 2), [1, 9, 20])
    np.testing.assert_allclose(found[metrics[0].name], found[text])
    assert not recwarn.list


def test_a_user_whom_scikit_learn_refuses_is_undefined_but_other_failures_are_named():
    def picky(outputs, targets):
        assert len(targets) > 1, "too few"

    arguments = "classification", np.float32([0, 0, 0]), np.array([0, 0, 1]), [1, 2]
    found = tallied(resolve_metrics([sk.log_loss], "classification", 2), *arguments)
    np.testing.assert_allclose(found["log_loss"], [math.nan, math.log(2)])
    with pytest.raises(FedrobustError, match=r"(?s)metric picky failed.*too few"):
        tallied(resolve_metrics(["error", picky], "classification", 2), *arguments)
