"""Times fedrobust, pfl, stock Flower and a plain loop on the same users, model and settings.

    python -m benchmarks.compare --data femnist --suite paper wide untuned

Prints Markdown, and exits with 1 if a contender did not learn as much as the others.
"""

import argparse
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch import nn

from benchmarks.cases import PAPER, SUITES, Case, Work
from benchmarks.measure import Measurement, measure
from benchmarks.trial import Contender, Trial
from fedrobust.data.sources import load
from fedrobust.results.environment import hardware, versions
from fedrobust.runtime.placement import resolve_device, usable_cores
from fedrobust.settings import DEVICES

PEERS = ("pfl", "flower")
# Contenders shuffle differently, so their test losses agree only roughly.
SHARE_OF_MEDIAN_PROGRESS = 0.7
EVALUATION_TOLERANCE = 0.005

Results = dict[Contender, Measurement]


def contenders(case: Case, device: str) -> list[Contender]:
    """Try every set-up of the peers on the paper's case, and the likely float32 ones elsewhere."""
    cores, thorough = usable_cores(), case == PAPER
    convolves = any(isinstance(part, nn.Conv2d) for part in case.network().modules())
    ours = [Contender("fedrobust", None, "auto"), Contender("fedrobust", 0, "auto")]
    if device == "cuda":
        ours = [ours[0], Contender("fedrobust", 1, "auto"), Contender("fedrobust", None, "float32")]
    elif convolves:
        ours.append(Contender("fedrobust", None, "bf16"))
    if case.strategy != "fedavg":
        return ours
    if device == "cuda":  # pfl takes one process a GPU
        actors = (4, 8, 12, 16) if thorough else (12,)
        peers = [("pfl", 1), *(("flower", min(count, cores)) for count in actors)]
    else:
        peers = list(product(PEERS, (1, cores))) if thorough else [("pfl", cores)]
        peers += [("pfl", 1)] * (case.users <= 10)  # its processes balance poorly on so few
        # On a CPU Flower trails pfl, and needs minutes for a thousand nodes.
        peers += [("flower", cores)] * (case == Case(case.model))
    tunings = [("float32", convolves)]
    if thorough:
        tunings = [("float32", False), ("float32", True), ("bf16", True)]
    setups = [Contender(*peer, *tuning) for peer, tuning in product(dict.fromkeys(peers), tunings)]
    return ours + setups + [Contender("loop")] * thorough


def laggards(case: Case, results: Results, initial_loss: float) -> list[Contender]:
    losses = np.array([result.loss for result in results.values()])
    if case.evaluation:
        good = np.isclose(losses, np.median(losses), rtol=EVALUATION_TOLERANCE)
    else:
        progress = initial_loss - losses
        good = (progress > 0) & (progress >= SHARE_OF_MEDIAN_PROGRESS * np.median(progress))
    return [contender for contender, fine in zip(results, good, strict=True) if not fine]


def print_case(case: Case, results: Results, baseline: Results, initial_loss: float) -> None:
    def fastest_peer(*precisions: str) -> float:
        return min(
            result.seconds_per_round
            for contender, result in baseline.items()
            if contender.simulator in PEERS and contender.precision in precisions
        )

    print(f"\n### {case} (test loss before training: {initial_loss:.3f})\n")
    print(
        "| contender | ms a round | vs float32 | vs all | first round, s | GB | GPU GB | loss | |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    for contender, (seconds, first, memory, gpu_memory, loss, path) in results.items():
        ratios = fastest_peer("float32") / seconds, fastest_peer("float32", "bf16") / seconds
        print(
            f"| {contender} | {1000 * seconds:,.1f} | {ratios[0]:.2f}x | {ratios[1]:.2f}x "
            f"| {first:.1f} | {memory / 1e9:.2f} | {gpu_memory / 1e9:.2f} | {loss:.3f} | {path} |",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist", help="a name or a file")
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["paper"])
    parser.add_argument("--only", default="", help="only the cases whose name contains this")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    flags = parser.parse_args()
    source = str(Path(flags.data).resolve()) if Path(flags.data).is_file() else flags.data
    data, device = load(source), resolve_device(flags.device)
    print(f"{data!r}\n\n{hardware(device)}\n\n{versions()}")

    measured: dict[Case, Results] = {}
    failed = False
    for case in (case for suite in flags.suite for case in SUITES[suite]):
        as_fedavg = replace(case, strategy="fedavg")
        if flags.only not in str(as_fedavg):
            continue
        with TemporaryDirectory() as scratch:
            Work.save(data, case, folder := Path(scratch))
            initial_loss = Work.open(folder).test_loss(case.network())
            measured[case] = {
                contender: measure(Trial(case, contender, source, device, folder))
                for contender in contenders(case, device)
            }
        print_case(case, measured[case], measured[as_fedavg], initial_loss)
        for contender in laggards(case, measured[case], initial_loss):
            print(f"\nFAILED: {contender} did not get the others' result")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
