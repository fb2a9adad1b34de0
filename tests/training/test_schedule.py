import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from fedrobust._util.randomness import round_keys, user_keys
from fedrobust.training.local_step import LocalStep
from fedrobust.training.schedule import shuffled_epochs


def batches_by_user(starts, sizes, keys, epochs, batch_size):
    schedule = shuffled_epochs(
        starts, sizes, keys, epochs=epochs, batch_size=batch_size, step=LocalStep(0.5)
    )
    assert np.allclose(schedule.example_rates().sum(axis=1), 0.5)
    lines = iter(zip(schedule.rows, schedule.counts, strict=True))
    return [[next(lines) for _ in range(steps)] for steps in schedule.steps]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 3), st.integers(1, 17))
def test_each_epoch_visits_each_row_once_whoever_else_is_in_the_cohort(sizes, epochs, batch_size):
    sizes = np.array(sizes)
    starts, keys = np.cumsum(sizes) - sizes, user_keys(np.arange(len(sizes)))
    for user, batches in enumerate(batches_by_user(starts, sizes, keys, epochs, batch_size)):
        own = list(range(starts[user], starts[user] + sizes[user]))
        lengths = [len(own[first : first + batch_size]) for first in range(0, len(own), batch_size)]
        assert [count for _, count in batches] == lengths * epochs
        seen = np.concatenate([rows[:count] for rows, count in batches]).reshape(epochs, -1)
        assert np.sort(seen).tolist() == [own] * epochs
        assert all(set(rows) <= set(own) for rows, _ in batches)
        (alone,) = batches_by_user(starts[[user]], sizes[[user]], keys[[user]], epochs, batch_size)
        assert np.array_equal([rows for rows, _ in alone], [rows for rows, _ in batches])


def test_every_order_is_equally_likely_across_seeds_rounds_users_and_epochs():
    users = user_keys(np.arange(30))
    keys = np.concatenate(
        [round_keys(users, seed, number) for seed in range(6) for number in range(6)]
    )
    sizes = np.full(len(keys), 4)
    orders = shuffled_epochs(0 * sizes, sizes, keys, epochs=2, batch_size=4, step=LocalStep(1)).rows
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 0.01
    assert (orders[::2] == orders[1::2]).all(axis=1).mean() < 0.07
