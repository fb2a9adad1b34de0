from itertools import islice

import cvxpy as cp
import numpy as np
import pytest
import torch

import fedrobust as fr
from fedrobust.minmax import (
    Game,
    RegularizedTransport,
    extragradient,
    gda,
    multistep_gda,
    project_ball,
    project_box,
    project_simplex,
    regularized_ascent,
)
from simulations.extragradient import NOISE, noisy_bilinear


def squared_errors(solver, steps, *sizes):
    torch.manual_seed(0)
    ones = torch.ones(2000, dtype=torch.float64)
    iterates = islice(solver(Game(noisy_bilinear), ones, ones, *sizes), steps)
    return np.array([(x**2 + y**2).mean().item() for x, y in iterates])


def test_on_noisy_xy_descent_ascent_diverges_and_extragradient_stalls():
    growing, stalled = squared_errors(gda, 60, 0.4), squared_errors(extragradient, 300, 0.4)
    assert growing[-1] / growing[-11] == pytest.approx((1 + 0.4**2) ** 10, rel=0.01)
    assert stalled[100:].mean() == pytest.approx(2 * NOISE**2 * 1.16 / 0.84, rel=0.02)


def test_the_double_stepsize_follows_its_recursion_with_a_slope_of_minus_one():
    def update(step):
        return 4 / (step + 10)

    errors, expected = squared_errors(extragradient, 2000, 0.4, update), [2.0]
    for size in map(update, range(2000)):
        shrink = (1 - size * 0.4) ** 2 + size**2
        expected.append(shrink * expected[-1] + 2 * NOISE**2 * size**2 * 1.16)
    assert errors == pytest.approx(expected[1:], rel=0.1)
    slope = np.polyfit(np.log(np.arange(300, 2000)), np.log(errors[300:]), 1)[0]
    assert slope == pytest.approx(-1, abs=0.1)


def test_acceleration_needs_far_fewer_gradients_when_ill_conditioned():
    curvatures, peak = np.geomspace(1e-3, 1, 20), np.linspace(-0.9, 1.5, 20)
    best = (curvatures * peak / (curvatures + 1e-4)).clip(-1, 1)

    def distance(steps, accelerated):
        options = {"project": project_box, "regularization": 1e-4, "step_size": 0.99}
        found = regularized_ascent(
            lambda y: curvatures * (peak - y),
            0 * peak,
            steps=steps,
            accelerated=accelerated,
            **options,
        )
        return np.abs(found - best).max()

    assert distance(600, True) < 1e-6 < distance(6000, False)


@pytest.mark.parametrize("seed", range(4))
def test_the_nash_gap_is_the_value_of_its_two_programs(seed):
    random = np.random.default_rng(seed)
    payoff, x = random.normal(size=(5, 4)), project_box(random.normal(size=5))
    y = project_simplex(random.normal(size=4))
    game = Game(lambda x, y: x @ torch.tensor(payoff) @ y, project_box, project_simplex)
    u, v = cp.Variable(5), cp.Variable(4)
    gains = (
        cp.Problem(cp.Maximize(-payoff @ y @ u), [cp.norm(u) <= 1, cp.abs(x + u) <= 1]),
        cp.Problem(cp.Maximize(x @ payoff @ v), [cp.norm(v) <= 1, y + v >= 0, cp.sum(v) == 0]),
    )
    wanted = max(problem.solve(cp.CLARABEL) for problem in gains)
    assert game.nash_gap(torch.tensor(x), torch.tensor(y)) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("accelerated", [False, True])
def test_multistep_gda_finds_the_smallest_enclosing_circle(accelerated):
    points = torch.tensor([[0.0, 0], [2, 0], [1, 1.5], [1, 0.2]], dtype=torch.float64)
    game = Game(
        lambda x, y: y @ (points - x).square().sum(1), lambda x: project_ball(x, 5), project_simplex
    )
    iterates = multistep_gda(
        game, points[0], torch.full((4,), 0.25, dtype=torch.float64), 0.004,
        ascent_size=10, ascent_steps=5, regularization=0.05, accelerated=accelerated,
    )  # fmt: skip
    solution = game.solve(iterates, tolerance=0.02, most_steps=3000, check_every=50)
    assert solution.converged
    assert solution.x.tolist() == pytest.approx([1, 5 / 12], abs=0.01)
    assert solution.y[3] == 0


def test_a_solver_that_fails_says_so():
    game, one = Game(lambda x, y: x * y), torch.tensor(1.0)
    assert not game.solve(gda(game, one, one, 0.1), 1e-3, most_steps=25).converged
    with pytest.raises(fr.DivergedError):
        game.solve(gda(game, one, one, 10), 1e-3, most_steps=1000)


@pytest.mark.parametrize("regularization", [0.3, 3])
def test_regularised_transport_has_the_solvers_value_and_gradient(regularization):
    torch.manual_seed(0)
    x, y = torch.randn(5, 2).double(), torch.randn(4, 2).double().requires_grad_()
    costs, plan = torch.cdist(x, y), cp.Variable((5, 4))
    total = cp.sum(
        cp.multiply(costs.detach().numpy(), plan) + regularization * cp.rel_entr(plan, 1 / 20)
    )
    best = cp.Problem(cp.Minimize(total), [plan.sum(1) == 1 / 5, plan.sum(0) == 1 / 4]).solve(
        cp.CLARABEL
    )

    transport = RegularizedTransport(torch.cdist, regularization, steps=1)
    first, *_, warmed = (transport(x, y) for _ in range(300))
    assert first.item() < warmed.item() == pytest.approx(best, abs=1e-6)
    ours, theirs = (
        torch.autograd.grad(it, y)[0] for it in (warmed, (costs * torch.tensor(plan.value)).sum())
    )
    assert ours.numpy() == pytest.approx(theirs.numpy(), abs=1e-4)
    assert RegularizedTransport(torch.cdist, regularization)(x[:1], y[:1]).item() == pytest.approx(
        costs[0, 0].item()
    )
