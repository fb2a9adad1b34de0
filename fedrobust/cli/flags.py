"""The flags that the commands share. Those for training are made from `Settings`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

from fedrobust.cli.data_flags import SOURCES, add_data_flags
from fedrobust.settings import DEVICES, MODELS, PRECISIONS, SCALINGS, Settings, kind_of
from fedrobust.simulation.presets import PRESETS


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
        help=f"{', '.join(MODELS)} or FILE.py:FACTORY "
        "(default: convnet for images, char-gru for text, else mlp)",
    )
    what(
        "--scaling",
        choices=SCALINGS,
        help="standard also scales arrays for your own model; imagenet suits most pretrained "
        "models; none leaves all inputs as they are",
    )
    what("--loss", metavar="LOSS", help="FILE.py:NAME, or a class in torch.nn such as L1Loss")
    what(
        "--metrics",
        nargs="+",
        action="extend",
        metavar="SPEC",
        help="error, accuracy, balanced_error, auc, f1, top_k:k=5, perplexity, rmse or "
        "FILE.py:NAME; the first leads (default: error, and what suits the labels)",
    )
    what("--transform", metavar="FILE.py:NAME", help="changes each training batch")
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
