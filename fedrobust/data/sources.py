"""Turns a name, a path or a data frame into a federation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedrobust._util.errors import require_count
from fedrobust._util.terminal import notices
from fedrobust.data import named
from fedrobust.data.array_files import is_idx, read_examples, require_options
from fedrobust.data.cifar import load_cifar
from fedrobust.data.columns import TEST, TRAIN
from fedrobust.data.federation import Federation
from fedrobust.data.image_folders import read_image_folder
from fedrobust.data.locating import Found, Kind, locate
from fedrobust.data.partition import Partition
from fedrobust.data.plays import read_plays
from fedrobust.data.tables.folders import Part, parts_of
from fedrobust.data.tables.format1 import Rereadable
from fedrobust.errors import InputError

DEFAULT_PARTITION = "dirichlet"
ROWS_IN_FILES = (Kind.TABLE, Kind.ARRAYS)


def load(
    source: Any,
    *,
    user_column: str | int | None = None,
    target: str | int | Sequence[str | int] | None = None,
    task: str | None = None,
    ignore: Sequence[str | int] = (),
    keep: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    sensitive: str | int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    split_column: str | int | None = None,
    group_column: str | int | None = None,
    image_size: int | None = None,
    partition: str | None = None,
    min_examples: int | None = None,
) -> Federation:
    """Load a named data set, which is downloaded once, a file, a folder or a data frame.

    Args:
        source: `"femnist"`, `"mnist"`, `"fashion-mnist"`, `"cifar10"`, `"shakespeare"`,
            `"adult"`, `"heart"`, `"glyphs"`, a path, or a table in memory: a data frame, columns
            by name, or a list of dicts.
        user_column: In a table, whose row it is. Columns are names, or positions counted from 1.
        target: In a table, what to predict. Several columns are several labels or amounts.
        task: `"classification"`, `"regression"`, `"multilabel"` or `"sequence"`, where the target
            could be more than one of them.
        ignore: Columns to leave out.
        keep: Inputs that would be left out as identifiers or row numbers.
        categorical: Columns whose numbers are codes, not quantities.
        sensitive: A column of groups to be fair to, which the model does not see.
        decimal: `"."` or `","`, where numbers such as 1,234 could be read either way.
        encoding: A text file's, such as `"cp1252"`. By default it is detected.
        sheet: A workbook's. By default, the one that has these columns.
        split_column: In a table, whether each row is for `train`, `validation` or `test`.
        group_column: In a table, the group of each row's user.
        image_size: Resizes each picture's short side to this, and crops the centre.
        partition: Deals the examples out to new users, as in `"dirichlet:users=100,alpha=0.5"`.
        min_examples: Leaves out the users who have fewer.
    """
    for option, count in (("image_size", image_size), ("min_examples", min_examples)):
        if count is not None:
            require_count(option, count)
    scheme = Partition(partition) if partition else None
    if scheme and group_column is not None:
        raise InputError("a partition makes new users, who would have no one group")
    targets = _as_list(target)
    given = {"user_column": user_column, "task": task, "decimal": decimal, "sheet": sheet}
    given |= {"sensitive": sensitive, "encoding": encoding, "split_column": split_column}
    given |= {"image_size": image_size, "target": targets[0] if len(targets) == 1 else None}
    given["group_column"] = group_column
    layout: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    lists = {"ignore": _as_list(ignore), "keep": _as_list(keep)}
    lists |= {"categorical": _as_list(categorical), "target": targets if len(targets) > 1 else []}
    layout |= {key: columns for key, columns in lists.items() if columns}

    found = locate(source, layout.get("target")) if isinstance(source, str | PathLike) else None
    if image_size and (not found or found.kind in (Kind.TABLE, Kind.HEART)):
        raise InputError("a table takes no image size")
    if not found:
        data = _frame(source, layout, scheme)
    elif found.kind is Kind.TABLE:
        data = _table_files(Path(source).expanduser(), found, layout, scheme)
    else:
        data = _examples(found, layout, scheme, every_role=min_examples is not None)
    data = data if min_examples is None else _without_small_users(data, min_examples)
    has_rows_of_its_own = not found or (found.kind in ROWS_IN_FILES and not found.public)
    if not has_rows_of_its_own:  # so `features` is the only order that anybody has seen
        vars(data)["given_rows"] = None
    return data


def _as_list(columns: Any) -> list[str | int]:
    if columns is None:
        return []
    return list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]


def _examples(
    found: Found, layout: dict[str, Any], scheme: Partition | None, every_role: bool
) -> Federation:
    kind, name, paths, public = found
    if kind is Kind.HEART:
        from fedrobust.data.tables.heart import read_heart
        from fedrobust.data.tables.reading import Layout

        data, has_users = read_heart(paths, name, Layout(**layout)), True
    elif kind is Kind.PLAYS:
        require_options(name, layout, ("encoding", "task"))
        data = read_plays(paths, name, layout.get("encoding"), every_role=every_role)
        has_users = True
    elif kind is Kind.CIFAR:
        require_options(name, layout, ("task",))
        data, has_users = load_cifar(paths, name), False
    elif kind is Kind.PICTURES:
        require_options(name, layout, ("image_size", "task"))
        data, has_users = read_image_folder(paths[0], name, layout.get("image_size"))
    else:
        data = read_examples(paths, name, needs_users=not scheme, **layout)
        has_users = not (paths and is_idx(paths[0]))
    if layout.get("task", data.task) != data.task:
        raise InputError(f"the task of {name} is {data.task}, not {layout['task']}")
    vars(data)["public"] = public  # in place, to keep a cached set's known fingerprint
    if not has_users:
        scheme = scheme or Partition(DEFAULT_PARTITION)
    return scheme.deal_in_place(data) if scheme else data


def _without_small_users(data: Federation, least: int) -> Federation:
    kept = np.flatnonzero(data.sizes >= least)
    if not len(kept):
        raise InputError(
            f"no user of {data.name} has {least:,} examples; the largest has {data.sizes.max():,}"
        )
    notices.print(
        f"Left out {len(data.users) - len(kept):,} of {len(data.users):,} users, "
        f"with under {least:,} examples"
    )
    return data if len(kept) == len(data.users) else data.select(kept)


def _table_files(
    source: Path, found: Found, layout: dict[str, Any], scheme: Partition | None
) -> Federation:
    parts = _parts(source, found.paths)
    data = _table(parts, found.name, layout, scheme)
    parts = [part._replace(path=part.path.absolute()) for part in parts]
    reread = partial(_table, parts, found.name, layout | {"literal": True}, scheme)
    return Rereadable.of(replace(data, public=found.public), reread)


def _is_adult(path: Path) -> bool:
    return path.name.endswith(named.ADULT_FILES)


def _parts(source: Path, paths: list[Path]) -> list[Part]:
    if len(paths) == 1:
        return [Part(paths[0])]
    if len(paths) == 2 and all(map(_is_adult, paths)):
        return [Part(paths[0], split=TRAIN), Part(paths[1], split=TEST)]
    return parts_of(source, paths)


def _table(
    parts: list[Part], name: str, layout: dict[str, Any], scheme: Partition | None
) -> Federation:
    from fedrobust.data.tables.reading import Layout, read_table

    header = named.ADULT_HEADER if _is_adult(parts[0].path) else ()
    if header:
        layout = {"target": "income", "user_column": None if scheme else "native-country"} | layout
    sites = {part.site for part in parts}
    if len(sites) < 2 or "" in sites:
        _require_users(f"{parts[0].path} is a table", layout, scheme)
    data = read_table(parts, name, Layout(**layout), header)
    return scheme.deal(data) if scheme else data


def _frame(frame: Any, layout: dict[str, Any], scheme: Partition | None) -> Federation:
    from fedrobust.data.tables.reading import Layout, read_frame

    data = read_frame(frame, "table", Layout(**layout))
    _require_users("the table has no users", layout, scheme)
    return scheme.deal(data) if scheme else data


def _require_users(subject: str, layout: dict[str, Any], scheme: Partition | None) -> None:
    if not scheme and layout.get("user_column") is None:
        raise InputError(
            f"{subject}: name its columns with --user-column and --target, "
            "or make users with --partition"
        )
