"""The flags that the commands share. Those for training are made from `Settings`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

from fedrobust.settings import DEVICES, PRECISIONS, SCALINGS, Settings, kind_of
from fedrobust.simulation.presets import PRESETS

SOURCES = "femnist, mnist, fashion-mnist, adult, glyphs, or a file or folder"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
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
    add_data_flags(parser)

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


def add_data_flags(parser: argparse.ArgumentParser) -> None:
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
