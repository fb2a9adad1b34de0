"""Federated averaging as a plain loop, which a simulation of any module must match."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.data import random_federation
from tests.support.runs import quietly

ROUNDS, EPOCHS, LR = 2, 3, 0.3
DATA = random_federation([7, 12, 4, 7, 9, 7, 3, 7])


def seeded(factory, seed=0):
    torch.manual_seed(seed)
    return factory()


def examples(data, user):
    rows = data.rows(np.array([user]))
    return torch.from_numpy(data.features[rows]), torch.from_numpy(data.labels[rows])


def plain_loop(build, data, users, **sgd):
    """Each user builds the module and its loss anew, and the state_dicts are averaged."""
    state = build()[0].state_dict()
    for _ in range(ROUNDS):
        total = dict.fromkeys(state, 0)
        for user in users:
            (local, loss), (x, y) = build(), examples(data, user)
            local.train()
            local.load_state_dict(state)
            optimizer = torch.optim.SGD(local.parameters(), LR, **sgd)
            for _ in range(EPOCHS):
                optimizer.zero_grad()
                loss(local(x.clone()), y).backward()
                optimizer.step()
            for name, value in local.state_dict().items():
                total[name] += value.double() * len(y) / data.sizes[users].sum()
        state = {
            k: v if state[k].is_floating_point() else v.round().long() for k, v in total.items()
        }
    model = build()[0]
    model.train()
    model.load_state_dict(state)
    model.eval()
    return model


def simulated(module, data, **options):
    steps = {"rounds": ROUNDS, "local_epochs": EPOCHS, "lr": LR, "batch_size": 12}
    return quietly(data, module, **steps | options)


def assert_same_model(result, wanted):
    torch.testing.assert_close(result.model.state_dict(), wanted.state_dict(), atol=2e-5, rtol=1e-4)


@torch.no_grad()
def assert_scores_are_the_returned_models(result, data, loss=functional.cross_entropy):
    for user in data.users:
        x, y = examples(data, user)
        error = (result.predict(x.numpy()) != y.numpy()).mean()
        assert result.users["error"][user] == pytest.approx(error)
        assert result.users["loss"][user] == pytest.approx(
            loss(result.model(x), y).item(), rel=1e-4
        )
