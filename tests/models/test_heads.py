"""A model's last layer, its loss and its targets are matched, or refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

BINARY, THREE = (random_federation([20] * 8, classes=classes) for classes in (2, 3))


class Head(nn.Module):
    def __init__(self, outputs, in_training=None, in_evaluation=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))
        self.ends = in_evaluation or in_training, in_training

    def forward(self, x):
        end = self.ends[self.training]
        return end(self.layers(x)) if end else self.layers(x)


def softmax(x):
    return x.softmax(1)


@pytest.mark.parametrize(
    ("outputs", "in_training", "in_evaluation", "loss"),
    [
        (1, torch.sigmoid, None, None),
        (1, lambda x: 1 / (1 + torch.exp(-x[:, 0])), None, None),
        (1, None, torch.sigmoid, None),
        (1, None, torch.sigmoid, nn.BCEWithLogitsLoss()),
        (3, softmax, None, None),
        (3, None, softmax, None),
        (3, None, softmax, nn.CrossEntropyLoss()),
        (3, softmax, None, lambda p, y: functional.nll_loss(p.log(), y)),
        (3, lambda x: x.log_softmax(1), None, nn.NLLLoss()),
    ],
)
def test_probabilities_give_the_run_that_logits_give(outputs, in_training, in_evaluation, loss):
    data = BINARY if outputs == 1 else THREE
    wanted = quietly(data, Head(outputs))
    result = quietly(data, Head(outputs, in_training, in_evaluation), loss=loss)
    assert flat(result.model) == pytest.approx(flat(wanted.model), abs=1e-5)
    assert result.users["loss"] == pytest.approx(wanted.users["loss"], abs=1e-5)
    assert np.array_equal(result.users["error"], wanted.users["error"])
    assert np.array_equal(result.predict(data.features), wanted.predict(data.features))


def test_a_sigmoid_is_attacked_as_its_logit_is():
    ours, wanted = (
        quietly(BINARY, Head(1, end), attacks=["fgsm"]).summary["attacks"]
        for end in (torch.sigmoid, None)
    )
    assert ours == wanted


@pytest.mark.parametrize(
    ("outputs", "end", "loss", "message"),
    [
        (1, None, nn.CrossEntropyLoss(), "does not tell class 0 from class 1"),
        (1, torch.flatten, nn.CrossEntropyLoss(), "does not tell class 0 from class 1"),
        (1, None, nn.SoftMarginLoss(), "does not tell class 0 from class 1"),
        (
            1,
            torch.sigmoid,
            nn.BCEWithLogitsLoss(),
            "gives probabilities, but the loss takes logits",
        ),
        (1, lambda x: x / 9 + 0.5, nn.BCELoss(), "gives logits, but the loss takes probabilities"),
        (1, functional.softplus, None, "neither a logit nor a probability"),
        (1, softmax, None, "whatever its weights"),
        (3, softmax, nn.CrossEntropyLoss(), "gives probabilities, but the loss takes logits"),
        (3, softmax, nn.NLLLoss(), "log_softmax"),
        (3, None, nn.NLLLoss(), "gives logits, but the loss takes log-probabilities"),
        (3, lambda x: x.softmax(0), None, "rest of its batch"),
    ],
)
def test_a_loss_that_does_not_fit_the_head_is_refused(outputs, end, loss, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(BINARY if outputs == 1 else THREE, Head(outputs, end), loss=loss)


@pytest.mark.parametrize("marker", [3, 255])
def test_ignored_rows_count_for_neither_the_model_nor_the_constant(marker):
    y, owners = THREE.labels.copy(), np.repeat(THREE.users, 20)
    y[::2] = marker
    data = fr.Federation.from_arrays(THREE.features, y, owners, task="classification")

    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets, ignore_index=marker)

    result = quietly(data, Head(3), loss=loss)
    wrong = result.predict(data.features) != y
    assert result.users["error"] == pytest.approx(wrong[1::2].reshape(8, 10).mean(1))
    tested = np.isin(owners, data.users[result.users["split"] == "test"])
    commonest = np.bincount(y[~tested & (y != marker)]).argmax()
    wanted = (y[tested & (y != marker)] != commonest).mean()
    assert result.summary["constant"]["mean_error"] == pytest.approx(wanted)

    data.labels[:20] = marker
    with pytest.raises(fr.InputError, match=r"ignores all the \w+ examples of user 0"):
        quietly(data, Head(3), loss=loss)


def amounts(of_signal):
    x = np.random.default_rng(0).normal(size=(320, 6))
    y = of_signal(x[:, 0])
    return fr.Federation.from_arrays(x, y, np.arange(320) // 40, task="regression")


@pytest.mark.parametrize(
    ("target", "end", "loss"),
    [
        (lambda x: 200 + 40 * x, functional.softplus, None),
        (lambda x: 200 + 40 * x, torch.exp, None),
        (lambda x: 200 + 40 * x, functional.softplus, nn.PoissonNLLLoss(log_input=False)),
        (lambda x: 200 + 40 * x, None, lambda out, y: ((out - y) / y).square().mean()),
        (lambda x: 3 + 2 * np.tanh(x), lambda x: 1 + 4 * x.sigmoid(), None),
        (lambda x: 0.5 + 0.4 * np.tanh(x), torch.sigmoid, nn.BCELoss()),
    ],
)
def test_a_target_is_scaled_only_so_far_as_the_head_and_the_loss_allow(target, end, loss):
    data = amounts(target)
    result = quietly(data, Head(1, end), loss=loss, scaling="standard", rounds=60)
    assert result.summary["mean_error"] < result.summary["constant"]["mean_error"] / 3
    errors = np.abs(result.predict(data.features) - data.labels).reshape(8, 40).mean(1)
    assert result.users["error"] == pytest.approx(errors, rel=1e-3)


def test_a_clamp_for_evaluation_alone_applies_in_the_targets_own_units():
    data = amounts(lambda x: 3 + 2 * np.tanh(x))
    result = quietly(data, Head(1, None, lambda x: x.clamp(1, 5)), scaling="standard", rounds=30)
    assert result.summary["mean_error"] < result.summary["constant"]["mean_error"] / 3


@pytest.mark.parametrize(
    ("target", "end", "loss", "message"),
    [
        (lambda x: x, torch.relu, None, "stay between 0 and inf"),
        (lambda x: 200 + 40 * x, torch.sigmoid, None, "stay between 0 and 1,"),
        (lambda x: 9 + x, None, nn.PoissonNLLLoss(), "log_input=False"),
    ],
)
def test_a_target_that_the_outputs_cannot_be_is_refused(target, end, loss, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(amounts(target), Head(1, end), loss=loss)
