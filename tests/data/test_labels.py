import numpy as np
import pytest

import fedrobust as fr
from fedrobust.data.format1 import as_in_format_1

pytestmark = pytest.mark.usefixtures("no_kernels")


def federation(y, **options):
    return fr.Federation.from_arrays(np.zeros((len(y), 1)), y, np.arange(len(y)) % 3, **options)


def drawn(random, weights, rows):
    return random.choice(len(weights), rows, p=np.divide(weights, np.sum(weights)))


def marked(random, classes, rows):
    return np.where(random.random(rows) < 0.2, 255, random.integers(classes, size=rows))


CLASSES = {
    "62": lambda random, rows: random.integers(62, size=rows // 10),
    "digits more often than letters": lambda r, rows: drawn(r, [15] * 10 + [2] * 52, rows),
    "100, with a long tail": lambda r, rows: drawn(r, np.geomspace(100, 1, 100), 10 * rows),
    "1,000": lambda random, rows: random.integers(1000, size=rows),
    "1,000 from 1": lambda random, rows: random.integers(1, 1001, rows),
    "some absent": lambda random, rows: random.choice(random.permutation(200)[:180], rows),
    "two digits": lambda random, rows: random.choice([3, 8], rows),
    "2 and a marker": lambda random, rows: marked(random, 2, rows).astype(np.uint8),
    "62 and a marker": lambda random, rows: marked(random, 62, rows),
    "floats, one absent": lambda random, rows: random.choice([0.0, 1, 2, 4], rows),
}
AMOUNTS = {
    "prices": lambda random, rows: random.lognormal(6, 1, rows),
    "round prices": lambda random, rows: 50 * random.integers(20, size=rows),
    "house prices": lambda random, rows: random.normal(3e5, 5e4, rows),
    "counts": lambda random, rows: random.geometric(0.02, rows) - 1,
    "counts about a mean": lambda random, rows: random.poisson(60, rows),
    "a bell from zero": lambda random, rows: random.normal(150, 50, rows).clip(0),
    "years": lambda random, rows: random.integers(1950, 2021, rows),
    "a few years": lambda random, rows: random.integers(2018, 2021, rows),
    "ages": lambda random, rows: random.integers(18, 91, rows),
    "changes": lambda random, rows: random.normal(0, 300, rows),
}


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("rows", [1000, 20_000])
def test_real_classes_need_no_task(kind, rows):
    for seed in range(10):
        y = CLASSES[kind](np.random.default_rng(seed), rows)
        assert federation(y).classes == int(y.max()) + 1


@pytest.mark.parametrize("kind", AMOUNTS)
@pytest.mark.parametrize("rows", [100, 1000, 20_000])
def test_whole_amounts_never_become_classes(kind, rows):
    for seed in range(10):
        y = AMOUNTS[kind](np.random.default_rng(seed), rows).astype(int)
        try:
            outcome = federation(y).task
        except fr.InputError as error:
            outcome = str(error)
        assert "regression" in outcome
        assert sorted(federation(y, task="regression").labels) == sorted(y)


def test_a_run_that_took_amounts_for_classes_finds_its_data_again():
    penalty_gradient = np.random.default_rng(0).integers(2000, 9000, 200)
    data, then = federation(penalty_gradient), federation(penalty_gradient, task="classification")
    assert (data.task, then.classes) == ("regression", penalty_gradient.max() + 1)
    assert as_in_format_1(data).fingerprint == then.fingerprint != data.fingerprint
    assert as_in_format_1(federation(penalty_gradient / 7)).task == "regression"
