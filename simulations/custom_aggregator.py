"""A new aggregator, compared with FedAvg. It takes the flags of `fedrobust run`."""

import os
import sys

import numpy as np

import fedrobust as fr
from fedrobust.cli import run


class WorstHalf(fr.Aggregator):
    """Train only the users whose loss is at least the cohort's median."""

    def weights(self, cohort: fr.Cohort) -> np.ndarray:
        return cohort.sizes * (cohort.losses >= np.median(cohort.losses))


if __name__ == "__main__":
    mine = f"{os.path.relpath(__file__)}:WorstHalf"
    sys.exit(run(["--strategy", "fedavg", mine, *sys.argv[1:]]))
