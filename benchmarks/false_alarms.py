"""How often the report calls a difference real between runs that differ only by luck.

Each group has four copies of FedAvg, which make six pairs. Within a seed they share the data and
the split, as compared strategies do, and each draws its own cohorts.

    python -m benchmarks.false_alarms
"""

import argparse
import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

import fedrobust as fr
from fedrobust.report.differences import paired_difference

COPIES = 4
SEED_COUNTS = (2, 3, 5)
STATISTICS = ("mean_error", "p90_error", "worst_decile_error")
# Users, examples of each, and the split. Few test examples make the errors coarse, and ties common.
SHAPES = ((60, 10, "users"), (6, 20, "within"), (40, 40, "users"))


@dataclass
class Lucky(fr.Aggregator):
    draw: int
    needs_losses = False

    def weights(self, cohort: fr.Cohort) -> np.ndarray:
        of_seed_and_round = np.random.randint(2**31)  # noqa: NPY002
        random = np.random.default_rng([self.draw, of_seed_and_round])
        return random.permutation(len(cohort.users)) < 3


def group_of_runs(number: int) -> np.ndarray:
    """Return the statistics by seed and copy."""
    users, size, split = SHAPES[number % len(SHAPES)]
    random, owners = np.random.default_rng(number), np.repeat(np.arange(users), size)
    x = random.normal(size=(len(owners), 6)) + 0.5 * random.normal(size=(users, 6))[owners]
    data = fr.Federation.from_arrays(x, x[:, 0] + x[:, 1] > random.normal(size=len(x)), owners)
    outcome = fr.sweep(
        data,
        "linear",
        [Lucky(COPIES * number + copy) for copy in range(COPIES)],
        seeds=range(max(SEED_COUNTS)),
        rounds=5,
        lr=0.5,
        split=split,
        workers=0,
        progress=False,
    )
    values = [[result.summary[key] for key in STATISTICS] for result in outcome.results]
    return np.reshape(values, (max(SEED_COUNTS), COPIES, len(STATISTICS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=60)
    verdicts = defaultdict(list)
    for number in range(parser.parse_args().groups):
        runs = group_of_runs(number)
        for seeds, pair in itertools.product(SEED_COUNTS, itertools.combinations(range(COPIES), 2)):
            first, second = (runs[:seeds, copy].T for copy in pair)
            verdicts[seeds].append([it.is_real for it in map(paired_difference, first, second)])
    for seeds, real in verdicts.items():
        shares = zip(STATISTICS, np.mean(real, axis=0), strict=True)
        listed = ", ".join(f"{key} {share:.1%}" for key, share in shares)
        print(f"{seeds} seeds, {len(real)} pairs: {np.mean(real):.1%} called real ({listed})")


if __name__ == "__main__":
    main()
