"""Times each rule's weights for 100,000 users with text ids, checks and copies included.

python -m benchmarks.aggregators
"""

import timeit
from functools import partial

import numpy as np

from fedrobust.aggregators.base import Aggregator, Cohort, Population
from fedrobust.aggregators.registry import AGGREGATORS
from fedrobust.aggregators.running_rule import RunningRule
from fedrobust.simulation.strategies import StrategySpec

USERS = 100_000
VARIANTS = (
    "superquantile:variant=filter",
    "superquantile:smoothing=0.1",
    "extremile:smoothing=0.1",
)


def main() -> None:
    random = np.random.default_rng(0)
    users, sizes = np.char.add("user", np.arange(USERS).astype(str)), random.integers(1, 500, USERS)
    cohort = Cohort(np.sort(users), sizes, random.gamma(2, 0.5, USERS), round=1)
    for spec in (*AGGREGATORS, *VARIANTS):
        rule = StrategySpec(spec).build().strategy
        assert isinstance(rule, Aggregator)
        weigh = partial(RunningRule(rule, Population(cohort.users, sizes)).weights, cohort)
        print(f"{spec}: {1000 * np.median(timeit.repeat(weigh, number=1, repeat=9)):.1f} ms")


if __name__ == "__main__":
    main()
