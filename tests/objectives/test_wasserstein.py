import numpy as np
import pytest
import torch
from scipy import integrate, stats
from scipy.optimize import minimize_scalar
from torch import nn

import fedrobust as fr
from fedrobust.models.loss import Loss
from fedrobust.objectives import Batch, Wasserstein
from tests.support.data import random_federation
from tests.support.runs import quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

SLOPE, POINTS = np.array([3.0, -4.0, 12.0]), np.random.default_rng(0).normal(size=(7, 3))
LINEAR = nn.Linear(3, 1, bias=False).double()
LINEAR.weight.data = torch.tensor(SLOPE[None])
BATCH = Batch(torch.tensor(POINTS), torch.zeros(7), loss=Loss(lambda outputs, _: outputs))


def closed_form(multiplier, radius, epsilon, delta, sigma):
    tau = epsilon + multiplier * delta
    soft = 169 / (4 * multiplier + 2 * tau / sigma**2) - 1.5 * tau * np.log(
        1 + 2 * multiplier * sigma**2 / tau
    )
    return multiplier * radius**2 + (POINTS @ SLOPE).mean() + soft


@pytest.mark.parametrize(
    "settings", [(0.5, 1, 0, 0.2), (0.5, 1e-7, 0, 0.2), (2, 0.01, 0.1, 1), (1, 0, 0.01, 0.3)]
)
@pytest.mark.parametrize("multiplier", [1e-6, 0.7, 1e4])
def test_the_dual_of_a_linear_loss_has_its_closed_form(settings, multiplier):
    value = Wasserstein(*settings).dual(LINEAR, BATCH, multiplier)
    assert value.item() == pytest.approx(closed_form(multiplier, *settings), rel=1e-6)


def test_the_dual_of_a_logistic_loss_matches_quadrature():
    torch.manual_seed(0)
    model, batch = nn.Linear(1, 1), Batch(torch.tensor([[0.3]]), torch.tensor([1]))
    model.weight.data[:], model.bias.data[:] = 2, 0
    value = Wasserstein(0.4, 0.1, 0.05, sigma=0.3, samples=200_000).dual(model, batch, 2.0)

    def integrand(z):
        return np.exp((np.logaddexp(0, -2 * z) - 2 * (z - 0.3) ** 2) / 0.2) * stats.norm.pdf(
            z, 0.3, 0.3
        )

    assert value.item() == pytest.approx(
        0.32 + 0.2 * np.log(integrate.quad(integrand, -5, 5)[0]), abs=1e-3
    )


def test_lambda_is_learned_and_the_value_nears_the_unregularised_one():
    torch.manual_seed(0)
    gaps = []
    for penalty in (1, 0.1, 0.01, 0.001):
        settings = 0.5, penalty, penalty / 100, 0.2
        objective = Wasserstein(*settings, samples=500)
        *_, value = (objective(LINEAR, BATCH).item() for _ in range(60))
        best = minimize_scalar(closed_form, bounds=(0, 100), args=settings)
        assert value == pytest.approx(best.fun, abs=0.01)
        gaps.append((POINTS @ SLOPE).mean() + 0.5 * 13 - value)
    assert objective.multiplier == pytest.approx(13, rel=0.02)
    assert gaps == sorted(gaps, reverse=True)
    assert 0 < gaps[-1] < 0.02 < 1 < gaps[0]

    (gradient,) = torch.autograd.grad(objective(LINEAR, BATCH), LINEAR.weight)
    assert gradient[0].numpy() == pytest.approx(POINTS.mean(0) + 0.5 * SLOPE / 13, abs=0.01)


def test_huge_losses_and_a_tiny_epsilon_stay_finite_in_float32():
    model = nn.Linear(3, 4)
    model.weight.data *= 1e4
    value = Wasserstein(epsilon=1e-9)(
        model, Batch(torch.tensor(POINTS).float(), torch.arange(7) % 4)
    )
    assert all(it.isfinite().all() for it in (value, *torch.autograd.grad(value, model.weight)))


def test_the_defaults_reach_the_radius_with_as_many_inputs_as_an_image_and_ignore_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(784, 1, bias=False))
    model[1].weight.data[:] = 1 / 28
    batch = Batch(torch.zeros(5, 784), torch.zeros(5), loss=BATCH.loss)
    objective = Wasserstein(radius=0.1)
    assert [objective(model, batch).item() for _ in range(40)][-1] == pytest.approx(0.1, rel=0.06)


def test_divergence_is_reported_as_for_any_run():
    with pytest.raises(fr.DivergedError):
        quietly(random_federation([9] * 8), "mlp", objective="wasserstein", lr=1e25, batch_size=2)
