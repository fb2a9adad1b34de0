"""The command line. It imports nothing heavy until the flags have been read."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from fedrobust.errors import FedrobustError, InputError
from fedrobust.settings import DEVICES, LR_SCHEDULES, MODELS, PRECISIONS, PRESETS

SUMMARY = "Compare federated aggregators by how well they serve each unseen user."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """The `fedrobust` command."""
    parser = _Parser(prog="fedrobust", description=SUMMARY)
    parser.add_argument("--version", action="version", version=version("fedrobust"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_run_flags(commands.add_parser("run", help="train and compare", description=SUMMARY))
    return _execute(parser.parse_args(arguments))


def run(arguments: Sequence[str] | None = None) -> int:
    """`fedrobust run`, for a script of its own."""
    parser = _Parser(description=SUMMARY)
    _add_run_flags(parser)
    return _execute(parser.parse_args(arguments))


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to compare").add_argument
    what(
        "--data",
        metavar="NAME_OR_PATH",
        help="femnist, glyphs, or an npz or parquet file "
        "(default: femnist, or glyphs if it cannot be downloaded)",
    )
    what(
        "--strategy",
        nargs="+",
        action="extend",
        metavar="SPEC",
        help="fedavg, superquantile, minmax or FILE.py:CLASS, with optional :KEY=VALUE,... "
        "(default: fedavg fedavg:weighting=equal superquantile:theta=0.5 minmax)",
    )
    what("--model", choices=MODELS, default="convnet", help="(default: convnet)")
    what("--seed", nargs="+", action="extend", type=int, metavar="S", help="(default: 0)")

    how = parser.add_argument_group(
        "training", "The other flags here override the preset."
    ).add_argument
    how(
        "--preset",
        choices=PRESETS,
        default="quick",
        help="paper is the published protocol (default: quick)",
    )
    how("--rounds", type=int, metavar="N")
    how("--users-per-round", type=int, metavar="N")
    how("--local-epochs", type=int, metavar="N")
    how("--batch-size", type=int, metavar="N")
    how("--lr", type=float, metavar="RATE", help="local learning rate")
    how("--lr-schedule", choices=LR_SCHEDULES, help="step halves the rate every 400 rounds")
    how("--test-fraction", type=float, metavar="F", help="share of users held out for testing")
    how("--validation-fraction", type=float, metavar="F", help="share held out for tuning")

    where = parser.add_argument_group("where").add_argument
    where(
        "--workers",
        type=int,
        metavar="N",
        help="Ray actors, or 0 for in-process (default: by job size)",
    )
    where("--device", choices=DEVICES, default="auto", help="(default: a GPU if there is one)")
    where("--precision", choices=PRECISIONS, default="auto", help="of matrix products' operands")
    where("--out", type=Path, metavar="DIR", help="the run folder (default: runs/DATE-TIME)")


def _execute(flags: argparse.Namespace) -> int:
    # As an exception, so that workers are stopped and the run folder is left in order.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        from fedrobust.comparison import compare

        compare(**vars(flags))
    except (FedrobustError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
