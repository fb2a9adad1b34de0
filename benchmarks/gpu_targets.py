"""The speed targets for an H100 or H200, and how each figure is measured."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import fedrobust
from benchmarks.cases import CIFAR, Case, Work
from benchmarks.data import data_source
from benchmarks.measure import Measurement, measure, running
from benchmarks.trial import Contender, Trial
from fedrobust.runtime.placement import usable_cores
from fedrobust.training.paths.lanes import LanesPath

DEFAULT = Contender("fedrobust", None, "auto")
LANES = Contender("fedrobust", 0, "auto", lanes_only=True)
FLOWER = Contender("flower", min(12, usable_cores()), channels_last=True)
PFL = Contender("pfl", channels_last=True)
LONG_RUN, TIMED_ROUNDS, PEER_ROUNDS = 1000, 40, 3
TINY_USERS, TINY_ROUNDS = 2, 2
# The rules of the published table.
SWEPT = (
    "fedavg", "fedavg:weighting=equal", "fedprox:mu=0.01", "minmax", "tilted:tilt=1",
    "superquantile:theta=0.1", "superquantile:theta=0.5", "superquantile:theta=0.8",
    "qfedavg:q=0.001", "qfedavg:q=10",
)  # fmt: skip


class Figure(NamedTuple):
    value: float
    path: str
    note: str


class Bench:
    """Runs trials and commands, each in a process of its own, and each trial only once."""

    def __init__(self, data: str, device: str, tiny: bool, scratch: Path, deadline: float) -> None:
        self._data, self._device, self._tiny = data, device, tiny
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
            source, folder = self._prepared(case)
            trial = Trial(case, contender, source, self._device, folder)
            result = measure(trial, self.seconds_left())
            if not math.isfinite(result.loss):
                raise RuntimeError(f"{contender} diverged")
            self._measured[case, contender] = result
        return self._measured[case, contender]

    def command(self, *arguments: str) -> tuple[float, str]:
        """Return the seconds from start to exit on the paper's preset, and the training path."""
        source, _ = self._prepared(self._sized(Case()))
        folder = Path(mkdtemp(dir=self._scratch))
        out, log = folder / "run", folder / "log"
        command = ["-m", "fedrobust", *arguments, "--preset", "paper", "--data", source]
        command += ["--device", self._device, "--out", str(out)]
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
        return seconds, first_run["training_path"].partition(";")[0]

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


def long_run(model: str, strategy: str = "fedavg") -> Case:
    """Lanes capture a graph for each size of batch as they meet it, so they warm up slowly."""
    rounds = 5 * TIMED_ROUNDS if model == "convnet" else TIMED_ROUNDS
    return Case(
        model, strategy=strategy, rounds=rounds, warm_up_rounds=rounds // 2, planned_rounds=LONG_RUN
    )


def round_milliseconds(bench: Bench, model: str, strategy: str = "fedavg") -> Figure:
    ours = bench.trial(long_run(model, strategy), DEFAULT)
    note = f"first round after {ours.seconds_to_first_round:.0f} s; test loss {ours.loss:.2f}"
    return Figure(1000 * ours.seconds_per_round, ours.path, note)


def lead(bench: Bench, model: str, contender: Contender, peers: tuple[Contender, ...]) -> Figure:
    ours = bench.trial(long_run(model), contender)
    if contender.lanes_only and not ours.path.startswith(LanesPath.name):
        raise RuntimeError(f"lanes were set aside for the {ours.path}")
    notes, times = [f"ours {1000 * ours.seconds_per_round:,.1f} ms"], []
    for peer in peers:
        try:
            seconds = bench.trial(Case(model, rounds=PEER_ROUNDS), peer).seconds_per_round
        except (RuntimeError, TimeoutError) as error:
            print(error, file=sys.stderr)
            notes.append(f"{peer.simulator} FAILED")
        else:
            times.append(seconds)
            notes.append(f"{peer.simulator} {1000 * seconds:,.0f} ms")
    if not times:
        raise RuntimeError("; ".join(notes))
    return Figure(min(times) / ours.seconds_per_round, ours.path, "; ".join(notes))


def paper_command(bench: Bench) -> Figure:
    bench.trial(long_run("convnet"), DEFAULT)  # warms the compiler's cache
    return Figure(*bench.command("run", "--strategy", "fedavg"), "from start to exit")


def thirty_runs(bench: Bench, seeds: int) -> Figure:
    """With fewer than three seeds, start-up counts more than once."""
    numbers = map(str, range(1, seeds + 1))
    seconds, path = bench.command("sweep", "--strategy", *SWEPT, "--seed", *numbers)
    runs = seeds * len(SWEPT)
    note = "from start to exit" if runs == 30 else f"scaled up from {runs} runs in {seconds:.0f} s"
    return Figure(seconds * 30 / runs, path, note)


def cifar_benchmark(bench: Bench) -> Figure:
    ours = bench.trial(replace(CIFAR, rounds=1500, evaluate_every=10), DEFAULT)
    assert ours.run_seconds
    note = f"synthetic images; all of `simulate`; {1000 * ours.seconds_per_round:.1f} ms a round"
    return Figure(ours.run_seconds, ours.path, note)


class Target(NamedTuple):
    """A lead, whose unit is `x`, must reach `required`. A time must not exceed it."""

    title: str
    unit: str
    required: float
    aim: float | None
    measure: Callable[[Bench], Figure]

    def is_met(self, value: float) -> bool:
        return value >= self.required if self.unit == "x" else value <= self.required


def _rule(title: str, strategy: str, required: float) -> Target:
    how = partial(round_milliseconds, model="convnet", strategy=strategy)
    return Target(title, "ms", required, None, how)


def _model(title: str, model: str, required: float, aim: float) -> Target:
    return Target(title, "ms", required, aim, partial(round_milliseconds, model=model))


def _lanes(title: str, model: str, required: float, aim: float, *peers: Contender) -> Target:
    how = partial(lead, model=model, contender=LANES, peers=peers)
    return Target(f"{title} on lanes alone, against the fastest peer", "x", required, aim, how)


_PAPER_LEAD = partial(lead, model="convnet", contender=DEFAULT, peers=(FLOWER, PFL))
# pfl takes one process a card. With norm layers that is far slower than Flower's twelve actors.
TARGETS = {
    "paper": Target("paper's round, against the fastest peer", "x", 120, 200, _PAPER_LEAD),
    "superquantile": _rule("superquantile", "superquantile", 9),
    "qfedavg": _rule("q-FedAvg", "qfedavg", 12),
    "median": _rule("median", "median", 15),
    "dropout": _model("CNN with dropout", "cnn-dropout", 45, 25),
    "batchnorm": _model("CNN with BatchNorm", "cnn-batchnorm", 25, 15),
    "resnet": _model("ResNet-20 with BatchNorm", "resnet20-batchnorm", 150, 80),
    "lanes-dropout": _lanes("CNN with dropout", "cnn-dropout", 10, 20, FLOWER, PFL),
    "lanes-batchnorm": _lanes("CNN with BatchNorm", "cnn-batchnorm", 10, 20, FLOWER),
    "lanes-resnet": _lanes("ResNet-20 with BatchNorm", "resnet20-batchnorm", 10, 20, FLOWER),
    "lanes-other": _lanes("LeNet", "lenet", 4, 15, FLOWER),
    "command": Target("the 1,000-round command", "s", 15, 10, paper_command),
    "cifar": Target("pfl's CIFAR-10 benchmark, 1,500 rounds", "s", 30, 12, cifar_benchmark),
    "sweep": Target("30 paper runs", "s", 200, 120, partial(thirty_runs, seeds=1)),
}
# These take too long to be among the others.
ON_REQUEST = {
    "sweep-in-full": Target("30 paper runs", "s", 200, 120, partial(thirty_runs, seeds=3)),
    "lanes-groupnorm": _lanes("ResNet-20 with GroupNorm", "resnet20-groupnorm", 4, 15, FLOWER),
    "lanes-resnet18": _lanes("ResNet-18 with GroupNorm", "resnet18-groupnorm", 4, 15, FLOWER),
    "lanes-leaf": _lanes("LEAF's CNN", "cnn-leaf", 4, 15, FLOWER, PFL),
}
