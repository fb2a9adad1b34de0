"""What other programs read from a run folder."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import fedrobust as fr
from tests.support.data import random_federation
from tests.support.runs import quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

DATA = random_federation([9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11, 30] * 2)


@pytest.mark.usefixtures("no_report")
def test_every_seed_saves_the_frozen_values_that_it_trained_with(tmp_path):
    def build(features, outputs):
        frozen = nn.Linear(features, 20).requires_grad_(False)
        return nn.Sequential(frozen, nn.Tanh(), nn.Linear(20, outputs))

    options = {"seeds": [1, 2], "rounds": 5, "out": tmp_path, "progress": False}
    for result in fr.sweep(DATA, build, "fedavg", **options).results:
        wrong = (
            fr.load_model(tmp_path, seed=result.summary["seed"], model=build).predict(DATA.features)
            != DATA.labels
        )
        assert np.add.reduceat(wrong, DATA.offsets[:-1]) / DATA.sizes == pytest.approx(
            result.users["error"]
        )


@pytest.mark.usefixtures("no_report")
def test_tensorboard_reads_the_history(tmp_path):
    history = quietly(DATA, rounds=6, evaluate_every=2, out=tmp_path, tensorboard=True).history
    (folder,) = (tmp_path / "tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload().Scalars("test_p90_error")
    assert [event.step for event in events] == [2, 4, 6]
    assert [event.value for event in events] == pytest.approx(history["test_p90_error"][1::2])
