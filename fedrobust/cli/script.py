"""What the scripts in `simulations/` share: their flags, their errors, and what they write."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from fedrobust._util.files import atomic_write
from fedrobust._util.plots import STYLE
from fedrobust.cli import guarded
from fedrobust.cli.default_folder import named_or_new_folder
from fedrobust.cli.flags import Parser
from fedrobust.errors import InputError
from fedrobust.report.tables import Table


class Findings(NamedTuple):
    figure: Figure
    tables: list[Table]


def count(text: str) -> int:
    """The type of a flag such as `--seeds`."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


def script_parser(about: str | None, full: str, data: str | None = None) -> argparse.ArgumentParser:
    parser = Parser(description=about)
    parser.add_argument("--out", type=Path, metavar="DIR", help="(default: runs/NAME-DATE-TIME)")
    parser.add_argument("--full", action="store_true", help=full)
    if data:
        parser.add_argument("--data", metavar="PATH", default=data, help=f"a local copy of {data}")
    return parser


def run_script(
    name: str, parser: argparse.ArgumentParser, experiment: Callable[[argparse.Namespace], Findings]
) -> None:
    """Print the experiment's tables, and write them and its picture as `NAME.md` and `NAME.png`."""
    flags = parser.parse_args()

    @rc_context(STYLE | {"text.parse_math": True})  # for log axes; no text here is a user's
    def write(out: Path) -> None:
        if (out / f"{name}.md").exists():
            raise InputError(f"{out} already holds {name}.md; choose another folder")
        with atomic_write(
            out / f"{name}.md"
        ) as text:  # first, so that a bad folder is found at once
            text.touch()
            figure, tables = experiment(flags)
            markdown = "\n".join(table.markdown() for table in tables)
            print(markdown)
            text.write_text(markdown, encoding="utf-8")
            with atomic_write(out / f"{name}.png") as picture:
                figure.savefig(picture, dpi=140)
        print(f"Wrote {out}: {name}.png and {name}.md")

    def carry_out() -> None:
        with named_or_new_folder(flags.out, f"{name}-") as out:
            write(out)

    sys.exit(guarded(carry_out))
