"""FedAvg against robust aggregation on real EMNIST writers. The same as `fedrobust run`."""

from fedrobust.cli import as_process, run

if __name__ == "__main__":
    as_process(run)
