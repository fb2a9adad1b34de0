"""A node's transforms of its users' changes."""

import numpy as np
import torch

from fedrobust.training import updates
from tests.support.data import random_federation
from tests.support.runs import quietly


def test_weights_and_scales_are_uploaded_before_users_train(monkeypatch, no_kernels, no_report):
    """On a GPU, a later upload would wait for the training."""
    events, train, upload = [], updates._plain, torch.from_numpy

    def noted_training(*arguments):
        update = train(*arguments)
        events.append("trained")
        return update

    def noted_upload(values):
        if values.dtype == np.float64:
            events.append("uploaded")
        return upload(values)

    def end_round(_):
        last_events.append(events[-1])

    last_events = []
    monkeypatch.setattr(updates, "_plain", noted_training)
    monkeypatch.setattr(torch, "from_numpy", noted_upload)
    options = {"corrupt": "reversed-updates", "evaluate_every": 9, "callbacks": [end_round]}
    quietly(random_federation([5] * 12), "linear", "qfedavg", **options)
    assert last_events == ["trained"] * 3
