"""Against a linear model, the worst input in a box is one of its corners, so all can be tried."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.objectives import Batch, Fgsm, FiniteMax, Pgd, PgdTraining, Trades
from tests.support.data import handwriting, random_federation
from tests.support.runs import flat, quietly, read_csv

pytestmark = pytest.mark.usefixtures("no_kernels")

CORNERS = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4)))


def case(classes):
    torch.manual_seed(0)
    model, x = nn.Linear(4, classes), torch.rand(30, 4)
    model.weight.data *= 5
    return model, Batch(x, model(x).argmax(1), pixels=True)


def at_corners(model, batch, epsilon):
    return model((batch.inputs + epsilon * CORNERS[:, None]).clamp(0, 1))


def test_the_finite_maximum_takes_the_worst_of_the_targeted_corners():
    (model, batch), losses = case(5), []
    for x, label in zip(batch.inputs, batch.targets, strict=True):
        tries = (x + 0.2 * (model.weight - model.weight[label]).sign()).clamp(0, 1)
        losses.append(
            functional.cross_entropy(model(tries), label.repeat(5), reduction="none").max()
        )
    ours, wanted = FiniteMax(0.2, steps=3)(model, batch), torch.stack(losses).mean()
    assert ours.item() == pytest.approx(wanted.item())
    torch.testing.assert_close(*(torch.autograd.grad(it, model.weight) for it in (ours, wanted)))


def test_pgd_training_and_both_attacks_find_the_worst_corner_of_a_two_class_model():
    model, batch = case(2)
    outputs = at_corners(model, batch, 0.2)
    losses = functional.cross_entropy(
        outputs.movedim(2, 1), batch.targets.expand(16, -1), reduction="none"
    )
    assert PgdTraining(0.2)(model, batch).item() == pytest.approx(losses.amax(0).mean().item())
    broken = (outputs.argmax(2) != batch.targets).any(0)
    assert 0 < broken.sum() < 30
    for attack in (Fgsm(0.2), Pgd(0.2, restarts=1)):
        assert torch.equal(attack.errors(model, batch), broken.float())


def test_a_confident_single_logit_that_is_squeezed_can_still_be_attacked():
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    model, x = Squeezed(1, 1, bias=False), np.tile([[-0.2], [0.2]], (129, 1))
    model.weight.data[:] = 100
    data = fr.Federation.from_arrays(x, x > 0, np.arange(258) // 129, sensitive=x[:, 0] > 0)
    summary = quietly(data, model, objective="pgd", attacks="fgsm", users_per_round=1).summary
    assert (summary["mean_error"], summary["attacks"]["fgsm"]["mean_error"]) == (0, 1)


def test_restarts_find_more_and_never_more_than_there_is():
    model, batch = case(6)
    possible = (at_corners(model, batch, 0.1).argmax(2) != batch.targets).any(0)
    weak, strong = (Pgd(0.1, 1, 0.03, restarts).errors(model, batch) for restarts in (0, 30))
    assert weak.sum() < strong.sum()
    assert ((weak <= strong) & (strong <= possible)).all()


def test_trades_adds_the_divergence_at_one_of_the_two_extreme_corners():
    model, batch = case(2)
    for x, label in zip(batch.inputs[:8, None], batch.targets[:8, None], strict=True):
        move = 0.2 * (model.weight[1] - model.weight[0]).sign()
        clean, ends = (
            model(x).softmax(1),
            model((x + torch.stack([move, -move])).clamp(0, 1)).softmax(1),
        )
        wanted = -clean[0, label].log() + 6 * (clean * (clean / ends).log()).sum(1)
        assert (wanted - Trades(0.2, steps=30)(model, Batch(x, label, True))).abs().min() < 1e-5


def test_searching_for_an_attack_leaves_batchnorm_alone():
    model, batch = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), case(3)[1]
    FiniteMax()(model, batch)
    assert (model[0].num_batches_tracked, model[0].training) == (1, True)


def test_a_federated_round_weighs_and_descends_the_robust_loss_in_pixel_units():
    arrays = handwriting()
    data = fr.Federation.from_arrays(
        arrays["images"][:, 0, :4], arrays["labels"] % 2, arrays["writer"]
    )
    model, seen = case(2)[0], []

    class Recording(fr.Tilted):
        def weights(self, cohort):
            seen.append(cohort)
            return super().weights(cohort)

    result = quietly(
        data, model, Recording(), objective="finite-max:epsilon=0.1", rounds=1, batch_size=50
    )
    (cohort,), losses = seen, []
    for user in cohort.users:
        rows = data.rows(user[None])
        moved = (data.features[rows] + 25.5 * CORNERS[:, None].numpy()).clip(0, 255)
        outputs, labels = (
            model(torch.from_numpy(result.scaling(moved))),
            torch.from_numpy(data.labels[rows]),
        )
        each = functional.cross_entropy(
            outputs.movedim(2, 1), labels.expand(16, -1), reduction="none"
        )
        losses.append(each.amax(0).mean())
    assert cohort.losses == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    torch.stack(losses).backward(torch.tensor(fr.Tilted().weights(cohort)).float())
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert flat(result.model) == pytest.approx(flat(model), abs=1e-6)


@pytest.mark.parametrize("objective", ["pgd", "trades", "wasserstein"])
@pytest.mark.parametrize("rule", ["minmax", "median"])
def test_random_objectives_repeat_with_any_rule(objective, rule):
    data = random_federation([9] * 8)
    first, second, plain = (
        flat(quietly(data, "mlp", rule, objective=it).model) for it in (objective, objective, None)
    )
    assert np.array_equal(first, second)
    assert not np.allclose(first, plain, atol=1e-5)


def test_the_command_reports_each_users_error_under_attack(monkeypatch, capsys, archive):
    flags = [
        "run",
        "--data",
        "hand.npz",
        "--model",
        "linear",
        "--rounds",
        "2",
        "--augment",
        "0.01",
        "--out",
        "o",
    ]
    flags += ["--strategy", "fedavg:objective=pgd(epsilon=0.05,steps=2)"]
    assert main([*flags, "--attack", "fgsm:epsilon=1e-6", "pgd:epsilon=1,steps=3,restarts=1"]) == 0
    assert "under fgsm:epsilon=1e-6" in capsys.readouterr().out
    for row in read_csv("o/users.csv"):
        *_, weak, strong = row.values()
        assert (weak, strong) == ((row["error"], "1.0") if row["split"] == "test" else ("", ""))

    before = read_csv("o/users.csv")
    monkeypatch.delattr(Pgd, "errors")
    assert main([*flags, "--resume"]) == 0
    assert read_csv("o/users.csv") == before


def selectively_penalised(outputs, labels):
    """Its shapes depend on the labels, which vmap cannot follow."""
    penalty = outputs[labels > 0].square().sum()
    return nn.functional.cross_entropy(outputs, labels) + 1e-3 * penalty


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "magic"}, "unknown objective 'magic'"),
        ({"objective": "pgd:radius=1"}, "its parameters are: epsilon, steps, step_size"),
        ({"objective": "trades:epsilon=-1"}, "epsilon must be"),
        ({"objective": "wasserstein", "loss": nn.CrossEntropyLoss(torch.rand(3))}, "plain mean"),
        ({"attacks": "fgsm", "loss": selectively_penalised}, "each example's loss"),
        ({"attacks": [Pgd()]}, "must be text"),
        ({"objective": "renyi"}, "needs a sensitive attribute"),
        ({"attacks": "pgd:restarts=-1"}, "restarts must be"),
    ],
)
def test_a_bad_objective_is_refused_before_any_worker_starts(options, message, monkeypatch):
    monkeypatch.delattr("fedrobust.simulation.scheduler.start_workers")
    with pytest.raises(fr.InputError, match=message):
        quietly(random_federation([9] * 8), **options)
