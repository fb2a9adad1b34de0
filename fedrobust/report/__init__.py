"""The report: a page of tables and figures, made from what run folders hold."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError

Folder = str | PathLike[str]


def report(*folders: Folder | Sequence[Folder], out: Folder | None = None) -> Path:
    """Write `report.html`, with its figures as PNG and SVG and its tables as Markdown and LaTeX.

    Args:
        *folders: Run folders on the same data, one by one or in a list.
        out: Where to write. By default into the run folder, if there is only one.

    Returns:
        The path of the page.
    """
    # Here, so that `import fedrobust` stays quick.
    from fedrobust.report.page import write_report
    from fedrobust.report.study import read_study

    given: list[Any] = []
    for part in folders:
        given += part if isinstance(part, list | tuple) else [part]
    if not (given and all(isinstance(it, str | PathLike) for it in given)):
        raise InputError("a report takes run folders, such as the `out` of simulate or sweep")
    paths = [Path(it).expanduser() for it in given]
    if len(paths) > 1 and not out:
        raise InputError("name a folder for the joint report, with --out or out=")
    target = Path(out).expanduser() if out else paths[0]
    if (target / "summary.json").exists() and [target.resolve()] != [it.resolve() for it in paths]:
        raise InputError(f"{target} holds a run with a report of its own; choose another folder")
    write_report(read_study(paths), target, parts=True)
    return target / "report.html"
