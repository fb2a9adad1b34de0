"""Times fedrobust, pfl, stock Flower and a plain loop on the same users, model and settings.

    python -m benchmarks.compare --data femnist --suite paper wide untuned
    python -m benchmarks.compare --suite workloads sequences --cifar10 cifar10

Prints Markdown, and exits with 1 if a contender failed or did not learn as much as the others.
"In all" ends with the trained model, or with the command's exit. Only fedrobust scores every user
before that, and only the command writes a report. "GB" is the peak of all of a contender's
processes, sampled each second.
"""

import argparse
import math
import re
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch import nn

from benchmarks.cases import PAPER, SUITES, Case, Work, exchanged
from benchmarks.data import data_source, load
from benchmarks.measure import Measurement, measure
from benchmarks.simulators.fedrobust import planned_workers
from benchmarks.trial import Contender, Trial
from fedrobust.data.federation import Federation
from fedrobust.results.environment import hardware, versions
from fedrobust.runtime.placement import resolve_device, usable_cores
from fedrobust.settings import DEVICES

PEERS = ("pfl", "flower")
# Contenders shuffle differently, so their test losses agree only roughly.
SHARE_OF_MEDIAN_PROGRESS = 0.7
EVALUATION_TOLERANCE = 0.005
# With no more users than this, of unequal size, pfl's processes balance poorly.
FEW_USERS = 10
HEADER = (
    "| contender | ms a round | vs float32 | vs all | first round, s | in all, s | GB | growth, MB "
    "| GPU GB | loss | |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|---|"
)

Results = dict[Contender, Measurement]


def contenders(case: Case, device: str, convolves: bool) -> list[Contender]:
    """Try every set-up of the peers on the paper's case, and the likely float32 ones elsewhere."""
    cores, thorough = usable_cores(), case == PAPER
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
        if case.users <= FEW_USERS:
            peers.append(("pfl", 1))
        # On a CPU Flower trails pfl, and needs minutes for a thousand nodes.
        if case == Case(case.model, rounds=case.rounds):
            peers.append(("flower", cores))
    tunings = [("float32", convolves)]
    if thorough:
        tunings = [("float32", False), ("float32", True), ("bf16", True)]
    setups = [Contender(*peer, *tuning) for peer, tuning in product(dict.fromkeys(peers), tunings)]
    return [*setups, Contender("loop"), *ours] if thorough else setups + ours


def planned_contenders(
    case: Case, data: Federation, device: str, convolves: bool, workers: int
) -> list[Contender]:
    """Time the default, whose `workers` the command gets too, and the placement it did not take."""
    cores = usable_cores()
    peers = [("pfl", 1), ("flower", min(12, cores))]
    if device == "cpu":
        peers = [("pfl", cores), ("flower", cores)]
        if case.users <= FEW_USERS and np.ptp(data.sizes):
            peers.append(("pfl", 1))
    others = [count for count in (0, 2 if device == "cpu" else 1) if count != workers]
    return [
        *(Contender(*peer, channels_last=convolves) for peer in dict.fromkeys(peers)),
        *(Contender("fedrobust", count, "auto") for count in (None, *others)),
        Contender("command", workers, "auto"),
    ]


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


def memory_allowance(case: Case, data: Federation, module: nn.Module) -> float:
    """Return 1.5 times the data, plus the model and each user's copy of what is sent in a round."""
    whole = sum(it.nbytes for it in module.state_dict().values())
    sent = sum(it.nbytes for it in exchanged(module).values())
    return 1.5 * (data.features.nbytes + data.labels.nbytes) + whole + case.users * sent


def row(contender: Contender, it: Measurement, baseline: Results, is_in_process: bool) -> str:
    baseline = {} if contender.simulator in PEERS else baseline
    cells = [
        str(contender),
        f"{1000 * it.seconds_per_round:,.1f}",
        lead(it, baseline, "float32"),
        lead(it, baseline, "float32", "bf16"),
        "" if math.isnan(it.seconds_to_first_round) else f"{it.seconds_to_first_round:.1f}",
        f"{it.seconds_in_all:.1f}",
        f"{it.peak_bytes / 1e9:.2f}",
        f"{it.growth_bytes / 1e6:,.0f}" if is_in_process else "",
        f"{it.peak_gpu_bytes / 1e9:.2f}",
        f"{it.loss:.3f}",
        it.path.partition(";")[0],
    ]
    return f"| {' | '.join(cells)} |"


def time_case(
    case: Case, flags: argparse.Namespace, device: str, folder: Path, measured: dict[Case, Results]
) -> bool:
    """Print each row as it finishes, the peers' first. Return whether all got the same result."""
    timed = replace(case, users=flags.users or case.users)
    given = {"shakespeare": flags.shakespeare, "heart": flags.heart}.get(case.data, flags.data)
    source = data_source(given, timed, folder, small=bool(flags.users), cifar10=flags.cifar10)
    data, module = load(source, timed), case.network()
    Work.save(data, timed, folder)
    initial_loss = Work.open(folder).test_loss(case, module, device)
    workers = planned_workers(timed, data, module, device)
    print(
        f"\n### {timed}\n\nTest loss before training: {initial_loss:.3f}. Workers by default: "
        f"{workers}. 1.5 x data + models: {memory_allowance(timed, data, module) / 1e6:,.1f} MB.\n"
        f"\n{HEADER}",
        flush=True,
    )

    convolves = any(isinstance(part, nn.Conv2d) for part in module.modules())
    if case.planned_rounds:
        entrants = planned_contenders(timed, data, device, convolves, workers)
    else:
        entrants = contenders(case, device, convolves)
    results, failures = measured.setdefault(case, {}), []
    baseline = measured.get(replace(case, strategy="fedavg"), {})
    for contender in (it for it in entrants if re.search(flags.contenders, str(it))):
        try:
            results[contender] = measure(Trial(timed, contender, source, device, folder))
        except RuntimeError as error:
            failures.append(str(error))
            continue
        its_workers = workers if contender.processes is None else contender.processes
        is_in_process = contender.simulator == "fedrobust" and not its_workers
        print(row(contender, results[contender], baseline, is_in_process), flush=True)
    behind = laggards(case, results, initial_loss) if results else []
    failures += [f"{contender} did not get the others' result" for contender in behind]
    for failure in failures:
        print(f"\nFAILED: {failure}", flush=True)
    return not failures


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="femnist", help="FEMNIST, as a name or a file")
    parser.add_argument("--shakespeare", default="shakespeare", help="a name or a file")
    parser.add_argument("--heart", default="heart", help="a name or a folder")
    parser.add_argument("--cifar10", help="a name, a file or a folder; by default, synthetic")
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
        with TemporaryDirectory() as scratch:
            failed |= not time_case(case, flags, device, Path(scratch), measured)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
