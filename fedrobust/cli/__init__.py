"""The command line. It imports nothing heavy until the flags have been read."""

import argparse
import gc
import io
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from fedrobust import __version__
from fedrobust.cli import commands
from fedrobust.cli.data_flags import SOURCES, add_data_flags
from fedrobust.cli.flags import Parser, add_run_flags
from fedrobust.errors import FedrobustError, InputError

SUMMARY = "Compare federated aggregators by how well they serve each unseen user."
# Importing PyTorch and Ray makes many objects, and next to no garbage.
GC_THRESHOLD = 100_000


def main(arguments: Sequence[str] | None = None) -> int:
    """The `fedrobust` command."""
    parser = Parser(prog="fedrobust", description=SUMMARY)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., None], help: str) -> argparse.ArgumentParser:
        added = subparsers.add_parser(name, help=help, description=help)
        added.set_defaults(action=action)
        return added

    add_run_flags(command("run", commands.run, "train and compare strategies"))
    sweep = command("sweep", commands.run, "the same as run --resume: do what is missing")
    add_run_flags(sweep)
    sweep.set_defaults(resume=True)
    command("strategies", commands.strategies, "list the strategies and their parameters")

    data = command("data", commands.data, "print and draw a data set's users")
    data.add_argument("data", nargs="?", metavar="SOURCE", help=SOURCES)
    data.add_argument("--out", type=Path, metavar="FILE", help="(default: NAME-users.png)")
    add_data_flags(data)

    report = command("report", commands.report, "write a report, figures and tables")
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="run folders")
    report.add_argument("--out", type=Path, metavar="DIR", help="(default: the run folder)")
    flags = vars(parser.parse_args(arguments))
    return guarded(partial(flags.pop("action"), **flags))


def run(arguments: Sequence[str] | None = None) -> int:
    """`fedrobust run`, for a script of its own."""
    parser = Parser(description=SUMMARY)
    add_run_flags(parser)
    return guarded(partial(commands.run, **vars(parser.parse_args(arguments))))


def as_process(command: Callable[[], int] = main) -> NoReturn:
    """Run a command and exit. The garbage collector would otherwise add a second to it."""
    gc.set_threshold(GC_THRESHOLD)
    status = command()
    gc.freeze()
    sys.exit(status)


def guarded(action: Callable[[], object]) -> int:
    """Return an action's exit status, with its error or interruption as a line of text."""
    stopped_by = signal.SIGINT

    def terminate(*_: object) -> NoReturn:
        # Ray lets only this exception through, to stop the workers and tidy the run folder.
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        raise KeyboardInterrupt

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has no ε, and may lack the letters of users' names.
        sys.stdout.reconfigure(errors="backslashreplace")
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        action()
    except (FedrobustError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
