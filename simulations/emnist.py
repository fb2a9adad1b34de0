"""FedAvg against robust aggregation on real EMNIST writers. The same as `fedrobust run`."""

import sys

from fedrobust.cli import run

if __name__ == "__main__":
    sys.exit(run())
