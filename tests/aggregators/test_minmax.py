import cvxpy as cp
import numpy as np
import pytest
from torch import nn

import fedrobust as fr
from tests.support.data import random_federation


def weigh(rule, users, losses):
    return rule.weights(fr.Cohort(users=users, sizes=[1] * len(users), losses=losses, round=1))


@pytest.mark.parametrize("seed", range(4))
def test_full_participation_converges_to_the_projection(seed):
    losses = np.random.default_rng(seed).uniform(0, 2, 12)
    rule = fr.MinMax(regularization=0.3, steps=2, step_size=0.1)
    nearest = cp.Variable(12, nonneg=True)
    distance = cp.sum_squares(nearest - losses / (0.3 * 12))
    cp.Problem(cp.Minimize(distance), [cp.sum(nearest) == 1]).solve()

    rounds = [weigh(rule, range(12), losses) for _ in range(100)]

    assert rounds[0] != pytest.approx(nearest.value, abs=1e-2)
    assert rounds[-1] == pytest.approx(nearest.value, abs=1e-6)


def test_scores_follow_users_and_one_at_zero_comes_back():
    rule = fr.MinMax(regularization=0.3, steps=1, step_size=0.5)
    rule.setup(fr.Population(np.array(list("abcde")), np.ones(5, int)))
    assert weigh(rule, list("abc"), [0, 2, 2])[0] == 0
    assert weigh(rule, list("de"), [1, 1]).tolist() == [0.5, 0.5]
    # Equal losses, so only the remembered scores, 1 and 0, tell these two apart.
    assert weigh(rule, list("da"), [1, 1]) == pytest.approx([0.625, 0.375])
    assert weigh(rule, list("ae"), [3, 1]).tolist() == [1, 0]


def test_the_model_reaches_a_solvers_min_max_solution():
    data = random_federation([30, 8, 50, 12, 20, 40, 9, 25], shape=(2,), classes=2, seed=1)
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight)
    options = {"rounds": 500, "users_per_round": 4, "batch_size": 50, "lr": 0.1, "progress": False}
    options |= {"precision": "float32", "split": "users"}
    result = fr.simulate(data, model, fr.MinMax(regularization=0.1), **options)

    # The inner maximum's dual: min over eta of eta + sum((loss - eta)+ ^ 2) / (2 lambda).
    direction, eta, losses = cp.Variable(2), cp.Variable(), []
    for user in np.flatnonzero(result.users["split"] == "train"):
        rows = data.rows(np.array([user]))
        signed = data.features[rows] * (1 - 2 * data.labels[rows])[:, None]
        losses.append(cp.sum(cp.logistic(signed @ direction)) / len(rows))
    excess = cp.sum_squares(cp.pos(cp.hstack(losses) - eta))
    cp.Problem(cp.Minimize(eta + excess / (2 * 0.1 * 4))).solve(cp.CLARABEL)

    def learned(run):
        return np.diff(run.model.weight.detach(), axis=0)[0]

    assert learned(result) == pytest.approx(direction.value, abs=1e-3)
    average = fr.simulate(data, model, fr.FedAvg("equal"), **options)
    assert learned(average) != pytest.approx(direction.value, abs=2e-2)
