"""Neither rounds nor calls leave memory behind."""

import gc

import psutil
import pytest

import fedrobust as fr
from tests.support.data import random_federation
from tests.support.runs import quietly

pytestmark = pytest.mark.slow

DATA = random_federation([9, 20, 4, 33, 7, 12, 5, 16, 2, 25, 11, 30] * 2)


@pytest.fixture(autouse=True)
def usual_garbage_collection():
    """The other tests put it off, and garbage that waits would count as a leak."""
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def test_memory_is_flat_over_rounds_and_over_calls():
    # The model is 0.17 MB and the data 12 MB, so keeping one a round or a call would show.
    data, during = random_federation([2] * 10 + [500_000 // 20] * 20), []
    watch = [lambda report: report.round in (100, 1000) and during.append(megabytes())]
    quietly(DATA, "mlp", "minmax", rounds=1000, lr=0.01, server_optimizer="adam", callbacks=watch)
    assert during[1] - during[0] < 10

    after = []
    for _ in range(20):
        fresh = fr.Federation.from_arrays(
            data.features + 1, data.labels, data.users.repeat(data.sizes)
        )
        quietly(fresh, "linear", rounds=1, max_local_steps=1)
        after.append(megabytes())
    assert after[19] - after[4] < 50
