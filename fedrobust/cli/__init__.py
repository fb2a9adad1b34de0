"""The command line. It imports nothing heavy until the flags have been read."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from fedrobust import __version__
from fedrobust.errors import FedrobustError, InputError
from fedrobust.settings import DEVICES, PRECISIONS, SCALINGS, Settings, kind_of
from fedrobust.simulation.presets import PRESETS

SUMMARY = "Compare federated aggregators by how well they serve each unseen user."
SOURCES = "femnist, mnist, fashion-mnist, adult, glyphs, or a file or folder"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """The `fedrobust` command."""
    parser = Parser(prog="fedrobust", description=SUMMARY)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: str, help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help)
        added.set_defaults(action=action)
        return added

    _add_run_flags(command("run", "cli.commands:compare", "train and compare strategies"))
    sweep = command("sweep", "cli.commands:compare", "the same as run --resume: do what is missing")
    _add_run_flags(sweep)
    sweep.set_defaults(resume=True)
    command(
        "strategies",
        "simulation.strategies:print_strategies",
        "list the strategies and their parameters",
    )

    data = command("data", "cli.overview:show", "print and draw a data set's users")
    data.add_argument("data", metavar="SOURCE", help=SOURCES)
    data.add_argument("--out", type=Path, metavar="FILE", help="(default: NAME-users.png)")
    _add_data_flags(data)

    report = command("report", "report.page:report", "write a report, figures and tables")
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="run folders")
    report.add_argument("--out", type=Path, metavar="DIR", help="(default: the run folder)")
    return _execute(parser.parse_args(arguments))


def run(arguments: Sequence[str] | None = None) -> int:
    """`fedrobust run`, for a script of its own."""
    parser = Parser(description=SUMMARY)
    parser.set_defaults(action="cli.commands:compare")
    _add_run_flags(parser)
    return _execute(parser.parse_args(arguments))


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to compare").add_argument
    what(
        "--data",
        metavar="NAME_OR_PATH",
        help=f"{SOURCES} (default: femnist, or glyphs if it cannot be downloaded)",
    )
    what(
        "--strategy",
        nargs="+",
        action="extend",
        metavar="SPEC",
        help="NAME or FILE.py:CLASS, with optional :KEY=VALUE,...; see `fedrobust strategies` "
        "(default: fedavg fedavg:weighting=equal superquantile:theta=0.5 minmax)",
    )
    what(
        "--vary",
        nargs="+",
        action="extend",
        metavar="KEY=V1,V2",
        help="try each value, with every strategy that takes the key",
    )
    what("--seed", nargs="+", action="extend", type=int, metavar="S", help="(default: 0)")
    what(
        "--model",
        metavar="MODEL",
        help="convnet, linear, mlp or FILE.py:FACTORY (default: convnet for images, else mlp)",
    )
    what(
        "--scaling",
        choices=SCALINGS,
        help="standard also scales arrays for your own model; none leaves all inputs as they are",
    )
    what("--loss", metavar="LOSS", help="FILE.py:NAME, or a class in torch.nn such as L1Loss")
    what(
        "--attack",
        dest="attacks",
        nargs="+",
        action="extend",
        metavar="SPEC",
        help="also score test users under fgsm or pgd, with optional :KEY=VALUE,...",
    )
    _add_data_flags(parser)

    how = parser.add_argument_group("training", "The other flags here override the preset.")
    how.add_argument("--preset", choices=PRESETS, default="quick", help="(default: quick)")
    for setting in fields(Settings):
        if setting.name != "seed":
            kind, choices = kind_of(setting), setting.metadata.get("choices")
            how.add_argument(
                "--" + setting.name.replace("_", "-"),
                type=kind,
                choices=choices,
                metavar=None if choices else {int: "N", float: "X", str: "SPEC"}[kind],
                help=setting.metadata["help"],
            )

    where = parser.add_argument_group("where").add_argument
    where(
        "--workers",
        type=int,
        metavar="N",
        help="Ray actors, or 0 for in-process (default: by job size)",
    )
    where("--device", choices=DEVICES, default="auto", help="(default: a GPU if there is one)")
    where("--precision", choices=PRECISIONS, default="auto", help="of matrix products' operands")
    where("--ray-address", metavar="ADDRESS", help="a running Ray cluster: HOST:PORT or auto")
    where("--out", type=Path, metavar="DIR", help="the run folder (default: runs/DATE-TIME)")
    where("--resume", action="store_true", help="carry on with, or extend, the runs in --out")
    where("--tensorboard", action="store_true", help="write curves to DIR/tensorboard")
    where(
        "--save-examples",
        action="store_true",
        help="put raw images of the worst-served users into the run folder and the report",
    )


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    about = "A COLUMN is a name in any letter case, or a position counted from 1."
    add = parser.add_argument_group("tables, and data without users", about).add_argument
    add("--user-column", metavar="COLUMN", help="whose row it is")
    add("--target", metavar="COLUMN", help="what to predict")
    add(
        "--task", choices=("classification", "regression"), help="(default: by the target's values)"
    )
    add("--ignore", nargs="+", action="extend", metavar="COLUMN", help="columns to leave out")
    add(
        "--keep",
        nargs="+",
        action="extend",
        metavar="COLUMN",
        help="inputs that would be left out as identifiers or row numbers",
    )
    add("--categorical", nargs="+", action="extend", metavar="COLUMN", help="codes, not amounts")
    add("--sensitive", metavar="COLUMN", help="groups to be fair to; it is not an input")
    add("--decimal", choices=(".", ","), metavar="MARK", help="for numbers such as 1,234")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: detected)")
    add("--sheet", metavar="NAME", help="of a workbook (default: the one with these columns)")
    add(
        "--partition",
        metavar="SPEC",
        help="make users: iid, dirichlet, shards or size-skew, with optional :KEY=VALUE,...",
    )


def _execute(flags: argparse.Namespace) -> int:
    module, function = vars(flags).pop("action").split(":")
    return guarded(lambda: getattr(import_module(f"fedrobust.{module}"), function)(**vars(flags)))


def guarded(action: Callable[[], object]) -> int:
    """Return an action's exit status, with its error or interruption as a line of text."""
    stopped_by = signal.SIGINT

    def terminate(*_: object) -> NoReturn:
        # Ray lets only this exception through, to stop the workers and tidy the run folder.
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        raise KeyboardInterrupt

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
