"""The flags that say how data is read. Each is a keyword of `fedrobust.load`."""

import argparse

SOURCES = (
    "femnist, mnist, fashion-mnist, cifar10, shakespeare, adult, heart, glyphs, or a file or folder"
)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    about = "A COLUMN is a name in any letter case, or a position counted from 1."
    add = parser.add_argument_group("reading the data", about).add_argument
    add("--user-column", metavar="COLUMN", help="whose row it is")
    add(
        "--target",
        nargs="+",
        action="extend",
        metavar="COLUMN",
        help="what to predict; several are several labels or amounts",
    )
    add(
        "--task",
        metavar="TASK",
        help="classification, regression, multilabel, sequence, or for a run FILE.py:CLASS "
        "(default: by the target's values)",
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
    add("--group-column", metavar="COLUMN", help="each user's group, such as their region")
    add("--sensitive", metavar="COLUMN", help="groups to be fair to; it is not an input")
    add("--decimal", choices=(".", ","), metavar="MARK", help="for numbers such as 1,234")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: detected)")
    add("--sheet", metavar="NAME", help="of a workbook (default: the one with these columns)")
    add("--split-column", metavar="COLUMN", help="train, validation or test for each row")
    add("--image-size", type=int, metavar="N", help="resize and crop pictures to N by N")
    add("--min-examples", type=int, metavar="N", help="leave out the users who have fewer")
    add(
        "--partition",
        metavar="SPEC",
        help="make users: iid, dirichlet, shards or size-skew, with optional :KEY=VALUE,...",
    )
