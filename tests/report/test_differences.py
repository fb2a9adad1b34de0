"""When a difference between strategies is called real."""

import numpy as np
import pytest
from scipy import stats

from fedrobust.report.differences import paired_difference


def test_intervals_over_seeds_are_those_of_a_paired_t_test():
    before, after = np.random.default_rng(0).beta(2, 9, (2, 4))
    wanted = stats.ttest_rel(after, before).confidence_interval()
    assert paired_difference(before, after).interval == pytest.approx(tuple(wanted))
    assert paired_difference([0.5], [0.1]) == (-0.4, None)
    assert paired_difference([0.5] * 6, [0.1] * 6).is_real
    assert not paired_difference([0.1 + 0.2] * 9, [0.3] * 9).is_real


@pytest.mark.parametrize("seeds", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("examples", [1, 3, 10, 1000])
def test_luck_is_seldom_called_real_however_coarse_the_errors(seeds, examples):
    pairs = np.random.default_rng(0).binomial(examples, 0.4, (1500, 2, seeds)) / examples
    assert np.mean([paired_difference(*pair).is_real for pair in pairs]) <= 0.07
