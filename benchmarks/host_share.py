"""Times all of the paper's round but its arithmetic.

A GPU has to wait for this, less the schedule, which is built while the card works.
"""

import argparse
import time
from typing import Any
from unittest.mock import patch

import numpy as np

import fedrobust as fr
from fedrobust._util.arrays import ModelState
from fedrobust.training.paths.fused.cpu.path import NumbaPath
from fedrobust.training.requests import CohortUpdate
from fedrobust.training.schedule import Schedule
from fedrobust.training.trainer import Trainer

WARM_UP = 50


def no_training(_: NumbaPath, state: ModelState, schedule: Schedule, __: object) -> CohortUpdate:
    change = ModelState._make(np.zeros_like(vector) for vector in state)
    return CohortUpdate(change, np.zeros(len(schedule.steps), bool))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist", help="a name or a file")
    parser.add_argument("--rounds", type=int, default=1000)
    flags, ends, scheduling, schedule = parser.parse_args(), [], [], Trainer.schedule

    def timed_schedule(*arguments: Any) -> Schedule:
        started = time.perf_counter()
        built = schedule(*arguments)
        scheduling.append(time.perf_counter() - started)
        return built

    def note_time(report: fr.RoundReport) -> None:
        ends.append(time.perf_counter())
        if report.round == 1:  # by now the path has passed its check against the loop
            patch.object(NumbaPath, "train", no_training).start()
            patch.object(Trainer, "schedule", timed_schedule).start()
        if report.round == flags.rounds:
            whole, part = (1000 * np.median(it[WARM_UP:]) for it in (np.diff(ends), scheduling))
            print(f"{whole:.2f} ms a round, of which the schedule takes {part:.2f}")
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
