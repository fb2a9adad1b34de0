"""Times fedrobust, pfl, stock Flower and a plain loop on the same users, model and settings.

    python -m benchmarks.compare --data femnist --suite paper wide untuned

Prints Markdown, and exits with 1 if a contender did not learn as much as the others.
"""

import argparse
import re
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch import nn

from benchmarks.cases import PAPER, SUITES, Case, Work
from benchmarks.data import data_source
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
        if case.users <= 10:  # its processes balance poorly on so few
            peers.append(("pfl", 1))
        # On a CPU Flower trails pfl, and needs minutes for a thousand nodes.
        if case == Case(case.model, rounds=case.rounds):
            peers.append(("flower", cores))
    tunings = [("float32", convolves)]
    if thorough:
        tunings = [("float32", False), ("float32", True), ("bf16", True)]
    setups = [Contender(*peer, *tuning) for peer, tuning in product(dict.fromkeys(peers), tunings)]
    return [*ours, *setups, Contender("loop")] if thorough else ours + setups


def laggards(case: Case, results: Results, initial_loss: float) -> list[Contender]:
    losses = np.array([result.loss for result in results.values()])
    if case.evaluation:
        good = np.isclose(losses, np.median(losses), rtol=EVALUATION_TOLERANCE)
    else:
        progress = initial_loss - losses
        good = (progress > 0) & (progress >= SHARE_OF_MEDIAN_PROGRESS * np.median(progress))
    return [contender for contender, fine in zip(results, good, strict=True) if not fine]


def lead(ours: Measurement, baseline: Results, *precisions: str) -> str:
    """Compare with the fastest peer in these precisions, if one was timed."""
    peers = [
        result.seconds_per_round
        for contender, result in baseline.items()
        if contender.simulator in PEERS and contender.precision in precisions
    ]
    return f"{min(peers) / ours.seconds_per_round:.2f}x" if peers else ""


def print_case(case: Case, results: Results, baseline: Results, initial_loss: float) -> None:
    print(f"\n### {case} (test loss before training: {initial_loss:.3f})\n")
    print(
        "| contender | ms a round | vs float32 | vs all | first round, s | GB | GPU GB | loss | |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    for contender, it in results.items():
        print(
            f"| {contender} | {1000 * it.seconds_per_round:,.1f} "
            f"| {lead(it, baseline, 'float32')} | {lead(it, baseline, 'float32', 'bf16')} "
            f"| {it.seconds_to_first_round:.1f} | {it.peak_bytes / 1e9:.2f} "
            f"| {it.peak_gpu_bytes / 1e9:.2f} | {it.loss:.3f} | {it.path.partition(';')[0]} |",
            flush=True,
        )


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist", help="a name or a file")
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["paper"])
    parser.add_argument("--only", default="", help="only the cases whose name matches this regex")
    parser.add_argument("--contenders", default="", help="likewise for contenders")
    parser.add_argument("--users", type=int, help="a quick look: this many users a round")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    return parser.parse_args()


def main() -> int:
    flags, failed = parse_flags(), False
    device = resolve_device(flags.device)
    print(f"{hardware(device)}\n\n{versions()}")
    cases = [case for suite in flags.suite for case in SUITES[suite]]
    measured: dict[Case, Results] = {}
    for case in (case for case in cases if re.search(flags.only, str(case))):
        entrants = [it for it in contenders(case, device) if re.search(flags.contenders, str(it))]
        timed = replace(case, users=flags.users or case.users)
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            source = data_source(flags.data, timed, folder, small=bool(flags.users))
            Work.save(load(source), timed, folder)
            initial_loss = Work.open(folder).test_loss(case.network(), device)
            measured[case] = {
                contender: measure(Trial(timed, contender, source, device, folder))
                for contender in entrants
            }
        baseline = measured.get(replace(case, strategy="fedavg"), {})
        print_case(timed, measured[case], baseline, initial_loss)
        for contender in laggards(case, measured[case], initial_loss):
            print(f"\nFAILED: {contender} did not get the others' result")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
