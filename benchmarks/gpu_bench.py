"""Runs the trials and commands of the GPU check, within its time."""

import json
import math
import subprocess
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import fedrobust
from benchmarks.cases import Case, Work
from benchmarks.data import data_source
from benchmarks.measure import Measurement, measure, measure_together, running
from benchmarks.trial import Contender, Trial
from fedrobust.runtime.placement import usable_cores

FLOWER = Contender("flower", min(12, usable_cores()), channels_last=True)
FLOWERS_SHARE_OF_TIME = 0.5
PEER_ROUNDS = 3
TINY_USERS, TINY_ROUNDS = 2, 2


def peer_case(model: str) -> Case:
    return Case(model, rounds=PEER_ROUNDS)


class Bench:
    """Each runs in a process of its own, so that a fault on the card spoils no other."""

    def __init__(self, data: str, device: str, tiny: bool, scratch: Path, deadline: float) -> None:
        self._data, self.device, self._tiny = data, device, tiny
        self._scratch, self._deadline = scratch, deadline
        self._work: dict[str, tuple[str, Path]] = {}
        self._measured: dict[tuple[Case, Contender], Measurement] = {}

    def seconds_left(self) -> float:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError("no time was left")
        return seconds

    def trial(self, case: Case, contender: Contender) -> Measurement:
        case = self._sized(case)
        if (case, contender) not in self._measured:
            trial = self._prepared_trial(case, contender)
            self._measured[case, contender] = measure(trial, self.seconds_left())
        if not math.isfinite(self._measured[case, contender].loss):
            raise RuntimeError(f"{contender} diverged")
        return self._measured[case, contender]

    def time_flower(self, models: Iterable[str]) -> None:
        """Do ahead what `trial` would be asked for, so that Flower's actors start only once."""
        trials = [self._prepared_trial(self._sized(peer_case(it)), FLOWER) for it in models]
        if trials:
            results = measure_together(trials, self.seconds_left() * FLOWERS_SHARE_OF_TIME)
            for trial, result in zip(trials, results, strict=True):
                self._measured[trial.case, FLOWER] = result

    def command(self, *arguments: str) -> tuple[float, str]:
        """Return the seconds from start to exit on the paper's preset, and the training path."""
        source, _ = self._prepared(self._sized(Case()))
        folder = Path(mkdtemp(dir=self._scratch))
        out, log = folder / "run", folder / "log"
        command = ["-m", "fedrobust", *arguments, "--preset", "paper", "--data", source]
        command += ["--device", self.device, "--out", str(out)]
        if self._tiny:
            command += ["--rounds", str(TINY_ROUNDS), "--users-per-round", str(TINY_USERS)]
        time_limit, started = self.seconds_left(), time.perf_counter()
        with log.open("w") as output, running(command, output) as process:
            try:
                status = process.wait(time_limit)
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"it was stopped after {time_limit:.0f} s") from None
        seconds = time.perf_counter() - started
        if status:
            raise RuntimeError(f"the command failed:\n{log.read_text()[-3000:]}")
        first_run = json.loads((out / "summary.json").read_text())["runs"][0]
        return seconds, first_run["training_path"]

    def _prepared_trial(self, case: Case, contender: Contender) -> Trial:
        source, folder = self._prepared(case)
        return Trial(case, contender, source, self.device, folder)

    def _sized(self, case: Case) -> Case:
        if not self._tiny:
            return case
        return replace(
            case, users=TINY_USERS, rounds=TINY_ROUNDS, warm_up_rounds=1, planned_rounds=None
        )

    def _prepared(self, case: Case) -> tuple[str, Path]:
        """A model's trials share a folder. Only the peers read their cohorts from it."""
        if case.model not in self._work:
            folder = Path(mkdtemp(dir=self._scratch))
            source = data_source(self._data, case, folder, small=self._tiny)
            Work.save(fedrobust.load(source), replace(case, rounds=PEER_ROUNDS), folder)
            self._work[case.model] = source, folder
        return self._work[case.model]
