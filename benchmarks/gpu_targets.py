"""The speed targets for an H100 or H200, and how each figure is measured."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.cases import CIFAR, Case
from benchmarks.gpu_bench import FLOWER, Bench, peer_case
from benchmarks.trial import Contender
from fedrobust.training.paths.lanes import LanesPath

DEFAULT = Contender("fedrobust", None, "auto")
LANES = Contender("fedrobust", 0, "auto", lanes_only=True)
PFL = Contender("pfl", channels_last=True)
LONG_RUN, TIMED_ROUNDS = 1000, 40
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
    lacks_lanes = contender.lanes_only and not ours.path.startswith(LanesPath.name)
    if lacks_lanes and bench.device == "cuda":
        raise RuntimeError(f"it took another path: {ours.path}")
    notes, times = [f"ours {1000 * ours.seconds_per_round:,.1f} ms"], []
    for peer in peers:
        try:
            seconds = bench.trial(peer_case(model), peer).seconds_per_round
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
    flower_model: str | None = None

    def is_met(self, value: float) -> bool:
        return value >= self.required if self.unit == "x" else value <= self.required


def _rule(title: str, strategy: str, required: float) -> Target:
    how = partial(round_milliseconds, model="convnet", strategy=strategy)
    return Target(title, "ms", required, None, how)


def _model(title: str, model: str, required: float, aim: float) -> Target:
    return Target(title, "ms", required, aim, partial(round_milliseconds, model=model))


def _lanes(title: str, model: str, required: float, aim: float, *peers: Contender) -> Target:
    how = partial(lead, model=model, contender=LANES, peers=peers)
    return Target(
        f"{title} on lanes alone, against the fastest peer", "x", required, aim, how, model
    )


_PAPER_LEAD = partial(lead, model="convnet", contender=DEFAULT, peers=(FLOWER, PFL))
# pfl takes one process a card. With norm layers that is far slower than Flower's twelve actors.
TARGETS = {
    "paper": Target(
        "paper's round, against the fastest peer", "x", 120, 200, _PAPER_LEAD, "convnet"
    ),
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
