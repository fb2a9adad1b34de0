import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedrobust as fr
from fedrobust.objectives import Batch, Renyi, joint_counts, parity, renyi_squared
from tests.support.runs import flat, quietly

pytestmark = pytest.mark.usefixtures("no_kernels")


def test_two_groups_follow_the_binary_formula():
    torch.manual_seed(0)
    groups = torch.randint(2, (200,))
    soft = (torch.randn(200, 4) + groups[:, None] * torch.arange(4)).softmax(1).double()
    best, rate = soft.T @ groups.double() / soft.sum(0), groups.double().mean()
    residual = (soft * (best - groups[:, None]) ** 2).sum(1).mean()
    assert renyi_squared(joint_counts(soft, groups)) == pytest.approx(
        1 - residual / (rate * (1 - rate))
    )


def test_independence_identity_and_empty_classes():
    table = np.random.default_rng(0).uniform(size=(3, 4))
    second = np.linalg.svd(table / np.sqrt(np.outer(table.sum(1), table.sum(0))))[1][1]
    for counts, wanted in (
        (np.outer([1.0, 2], [3, 4]), 0),
        (np.eye(3), 1),
        (np.r_[table, [[0] * 4]], second**2),
    ):
        assert renyi_squared(torch.tensor(counts)) == pytest.approx(wanted, abs=1e-9)
        assert Renyi.penalty_gradient(torch.tensor(counts)).isfinite().all()


def segregated():
    """Every user is of one group, so that no user's own data shows any unfairness."""
    random, users = np.random.default_rng(0), np.repeat(np.arange(20), np.arange(20) + 40)
    x = random.normal(size=(len(users), 3)) + np.outer(users % 2, [2, 0, 0])
    return fr.Federation.from_arrays(x, x[:, 0] + x[:, 1] > 1, users, sensitive=users % 2)


def test_federated_steps_descend_the_penalty_of_the_summed_counts():
    torch.manual_seed(0)
    data, model = segregated(), nn.Linear(3, 2)
    options = {"users_per_round": 10, "batch_size": 100}
    result = quietly(data, copy.deepcopy(model), objective="renyi:strength=3", **options)
    rows = data.rows(result.weights["user"])
    x, y, groups = (torch.from_numpy(it[rows]) for it in (data.features, data.labels, data.groups))
    for _ in range(3):
        model.zero_grad()
        Renyi(3)(model, Batch(x, y, groups=groups)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert flat(result.model) == pytest.approx(flat(model), abs=1e-6)


@pytest.mark.parametrize("rule", ["fedavg", "tilted"])
def test_the_penalty_brings_parity_to_unseen_users(rule):
    data, options = segregated(), {"users_per_round": 10, "batch_size": 100, "rounds": 60}
    plain, fair = (
        quietly(data, "mlp", rule, objective=it, lr=0.03, **options) for it in (None, "renyi")
    )
    assert plain.summary["fairness"]["p_percent"] < 40 < 70 < fair.summary["fairness"]["p_percent"]
    rows = data.rows(np.flatnonzero(fair.users["split"] == "test"))
    assert fair.summary["fairness"] == parity(fair.predict(data.features[rows]), data.groups[rows])


def test_a_tables_sensitive_column_is_no_input_and_follows_its_rows(tmp_path):
    (tmp_path / "t.csv").write_text(
        "who,x,Sex,y\nb,1,male,0\na,2,Female,1\nb,3,female,0\na,4,male,1\n"
    )
    for partition in (None, "iid:users=3"):
        data = fr.load(
            tmp_path / "t.csv", user_column="who", target="y", sensitive="sex", partition=partition
        )
        assert dict(zip(data.features.ravel(), data.groups, strict=True)) == {
            1: 1,
            2: 0,
            3: 0,
            4: 1,
        }
