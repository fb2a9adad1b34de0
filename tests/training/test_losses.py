"""Users' own losses, single outputs and regression."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr
from benchmarks.zoo import example
from fedrobust.training.paths.select import choose_path
from tests.support.data import random_federation
from tests.support.oracles import DEVICE, assert_matches_textbook, build_path, schedule_for
from tests.support.runs import flat, quietly

SIZES = [2, 8, 10, 19, 4]


def focal(logits, labels):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return (losses * (1 - torch.exp(-losses)) ** 2).mean()


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (nn.CrossEntropyLoss(), "fused"),
        (focal, "batched"),
        (nn.CrossEntropyLoss(label_smoothing=0.2), "batched"),
        (nn.CrossEntropyLoss(reduction="sum"), "loop"),
        (nn.CrossEntropyLoss(torch.tensor([1, 1, 1, 1, 1.01])), "loop"),
        (lambda logits, labels: focal(logits, labels) + logits.std(), "loop"),
    ],
)
def test_a_loss_is_batched_only_if_it_is_a_mean_over_examples(loss, expected):
    module, data = example("MLP", 8, SIZES)
    path, _ = build_path(choose_path, module, data, 8, device=DEVICE, loss=loss)
    assert expected in path.name
    exact = copy.deepcopy(loss).double() if isinstance(loss, nn.Module) else loss
    assert_matches_textbook(path, module, data, schedule_for(data, 8, lr=0.02), loss=exact)

    result = quietly(data, module, users_per_round=2, loss=loss)
    rows = data.rows(np.array([3]))
    wanted = loss(result.outputs(data.features[rows]), torch.from_numpy(data.labels[rows]))
    assert result.users["loss"][3] == pytest.approx(wanted.item(), rel=1e-4)


def test_class_weights_are_noticed_in_a_model_that_starts_from_zero():
    loss = nn.CrossEntropyLoss(torch.tensor([1, 1, 1.02]))
    assert "plain mean" in quietly(random_federation([9] * 8), loss=loss).summary["training_path"]


@pytest.mark.parametrize(
    ("last", "loss"),
    [(nn.Identity(), None), (nn.Flatten(0), nn.BCEWithLogitsLoss()), (nn.Sigmoid(), nn.BCELoss())],
)
def test_a_single_output_is_the_same_classifier_as_a_logit_or_a_probability(last, loss):
    data = random_federation([20] * 8, classes=2)
    torch.manual_seed(0)
    layer = nn.Linear(6, 1)
    result = quietly(data, nn.Sequential(layer, last), loss=loss, rounds=1, batch_size=20, lr=1)
    rows = data.rows(result.weights["user"])
    x, y = torch.from_numpy(data.features), torch.from_numpy(data.labels)
    functional.binary_cross_entropy_with_logits(layer(x[rows])[:, 0], y[rows].float()).backward()
    torch.optim.SGD(layer.parameters(), 1).step()
    assert flat(result.model) == pytest.approx(flat(layer), abs=1e-6)
    wrong = (layer(x)[:, 0] > 0) != y
    assert result.users["error"] == pytest.approx(wrong.view(8, 20).double().mean(1).numpy())


@pytest.mark.usefixtures("no_kernels")
def test_regression_reaches_least_squares_and_reports_absolute_errors():
    random = np.random.default_rng(0)
    x, users = random.normal(size=(240, 3)), np.arange(240) // 30
    data = fr.Federation.from_arrays(x, y := x @ [1, -2, 0.5] + random.normal(size=240), users)
    result = quietly(data, "linear", rounds=60, batch_size=30, lr=0.2)
    rows = data.rows(result.weights["user"])
    design = np.c_[x, np.ones(240)]
    best = design @ np.linalg.lstsq(design[rows], y[rows])[0]
    assert result.predict(x) == pytest.approx(best, abs=1e-4)
    assert result.users["error"] == pytest.approx(np.abs(best - y).reshape(8, 30).mean(1), abs=1e-4)


@pytest.mark.usefixtures("no_kernels")
def test_regression_survives_squeeze_and_refuses_broadcasts_and_blow_ups():
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    x = np.random.default_rng(0).normal(size=(258, 3))
    data, options = (
        fr.Federation.from_arrays(x, x.sum(1), np.arange(258) % 2),
        {"users_per_round": 1},
    )
    result = quietly(data, Squeezed(3, 1), **options)
    assert result.predict(x[:1]) == pytest.approx([x[0].sum()], abs=0.1)
    with pytest.raises(fr.InputError, match=r"returns shape \(6, 6\)"):
        quietly(data, loss=lambda outputs, targets: (outputs[:, 0] - targets).abs(), **options)
    with pytest.raises(fr.DivergedError):
        quietly(data, lr=1.5, rounds=2, **options)
