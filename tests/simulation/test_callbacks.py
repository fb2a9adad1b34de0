"""What watches a run: callbacks and early stopping."""

import numpy as np
import pytest

from tests.support.data import random_federation
from tests.support.runs import flat, quietly

DATA = random_federation([9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11, 30] * 2)


def test_a_callback_sees_each_model_and_can_end_the_run():
    models = []
    result = quietly(
        DATA, rounds=9, callbacks=[lambda it: models.append(it.model) or it.round == 4]
    )
    assert result.summary["rounds"] == len(models) == 4
    assert np.array_equal(flat(models[1]), flat(quietly(DATA, rounds=2).model))

    averaged = quietly(DATA, rounds=4, average_last=0.5)
    assert flat(averaged.model) == pytest.approx((flat(models[2]) + flat(models[3])) / 2, abs=1e-7)


def test_early_stopping_returns_the_best_validated_model():
    options = {"validation_fraction": 0.2, "lr": 3}
    result = quietly(
        DATA, rounds=500, evaluate_every=2, patience=3, stop_on="mean_error", **options
    )
    curve = result.history["validation_mean_error"]
    best = np.nanargmin(curve) + 1
    assert (result.summary["best_round"], result.summary["rounds"]) == (best, best + 6)
    assert result.summary["validation"]["mean_error"] == curve[best - 1]
    assert np.array_equal(flat(result.model), flat(quietly(DATA, rounds=best, **options).model))
    assert not any(name.startswith("test") for name in result.history)
