"""Times all of the paper's round but its arithmetic, which is what a GPU has to wait for."""

import argparse
import time
from unittest.mock import patch

import numpy as np

import fedrobust as fr
from fedrobust._util.arrays import ModelState
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.requests import CohortUpdate
from fedrobust.training.schedule import Schedule

WARM_UP = 50


def no_training(_: NumbaPath, state: ModelState, schedule: Schedule, __: object) -> CohortUpdate:
    change = ModelState._make(np.zeros_like(vector) for vector in state)
    return CohortUpdate(change, np.zeros(len(schedule.steps), bool))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist", help="a name or a file")
    parser.add_argument("--rounds", type=int, default=1000)
    flags, ends = parser.parse_args(), []

    def note_time(report: fr.RoundReport) -> None:
        ends.append(time.perf_counter())
        if report.round == 1:  # by now the path has passed its check against the loop
            patch.object(NumbaPath, "train", no_training).start()
        if report.round == flags.rounds:
            print(f"{1000 * np.median(np.diff(ends[WARM_UP:])):.2f} ms a round")
            raise SystemExit

    fr.simulate(
        fr.load(flags.data),
        preset="paper",
        rounds=flags.rounds,
        evaluate_every=flags.rounds + 1,
        device="cpu",
        workers=0,
        callbacks=[note_time],
        progress=False,
    )


if __name__ == "__main__":
    main()
