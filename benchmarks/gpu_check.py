"""Measures each speed target for an H100 or H200, and prints it beside the required figure.

    python -m benchmarks.gpu_check --data femnist
    python -m benchmarks.gpu_check --data femnist --only paper resnet lanes-resnet

Prints Markdown, row by row, and exits with 1 unless every target is met.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu_bench import Bench
from benchmarks.gpu_targets import ON_REQUEST, TARGETS, Target
from fedrobust.errors import InputError
from fedrobust.results.environment import hardware, versions
from fedrobust.runtime.placement import resolve_device

ALL_TARGETS = TARGETS | ON_REQUEST


def check(name: str, target: Target, bench: Bench) -> bool:
    """Print the target's row, and return whether it is met."""
    try:
        bench.seconds_left()
        value, path, note = target.measure(bench)
    except TimeoutError as error:
        outcome = ["", "not measured", "", str(error)]
    except Exception as error:  # the other targets are still worth the card's time
        traceback.print_exc()
        outcome = ["", "failed", "", str(error).strip().rpartition("\n")[2]]
    else:
        verdict = "pass" if target.is_met(value) else "miss"
        outcome = [f"{value:,.1f} {target.unit}", verdict, path, note]
    aim = f"{target.aim} {target.unit}" if target.aim else ""
    print_row(name, target.title, f"{target.required} {target.unit}", aim, *outcome)
    return outcome[1] == "pass"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="femnist", help="a name or a file")
    parser.add_argument("--only", nargs="+", choices=ALL_TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=470, help="stop measuring after this long")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="two users and rounds, to test this")
    flags = parser.parse_args(arguments)
    try:
        device = resolve_device(flags.device)
    except InputError as error:
        parser.error(str(error))
    print(f"{hardware(device)}\n\n{versions()}\n")
    if flags.tiny or device == "cpu":
        print("The targets are for a card at full size, so these figures say nothing of them.\n")
    print_row("name", "target", "required", "aim", "measured", "", "training path", "")
    print_row("---", "---", "--:", "--:", "--:", "---", "---", "---")
    with TemporaryDirectory() as scratch:
        bench = Bench(flags.data, device, flags.tiny, Path(scratch), started + flags.seconds)
        models = {ALL_TARGETS[name].flower_model for name in flags.only}
        try:
            bench.time_flower(sorted(model for model in models if model))
        except Exception:  # each row tries again by itself
            traceback.print_exc()
        met = [check(name, ALL_TARGETS[name], bench) for name in flags.only]
    print(f"\n{sum(met)} of {len(met)} targets met, in {time.monotonic() - started:.0f} s")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
