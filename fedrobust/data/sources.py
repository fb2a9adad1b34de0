"""Turns a name or a path into a federation."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from fedrobust.data import named
from fedrobust.data.federation import Federation
from fedrobust.data.partition import Partition
from fedrobust.data.readers import holds_images
from fedrobust.data.shards import SHARDS, find_shards, read_examples
from fedrobust.errors import InputError, reading

NAMES = ("femnist", "glyphs", *named.PUBLISHED)
TABLES = (".csv", ".tsv", ".tab", ".txt", ".data", ".test", ".dat", ".parquet")
DEFAULT_PARTITION = "dirichlet"


def load(
    source: str | PathLike[str],
    *,
    user_column: str | int | None = None,
    target: str | int | None = None,
    task: str | None = None,
    ignore: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    sensitive: str | int | None = None,
    decimal: str | None = None,
    partition: str | None = None,
) -> Federation:
    """Load a named data set, which is downloaded once, or a file or folder.

    Args:
        source: `"femnist"`, `"mnist"`, `"fashion-mnist"`, `"adult"`, `"glyphs"`, or a path.
        user_column: In a table, whose row it is. Columns are names, or positions counted from 1.
        target: In a table, what to predict.
        task: `"classification"` or `"regression"`, where the target could be either.
        ignore: Columns to leave out.
        categorical: Columns whose numbers are codes, not amounts.
        sensitive: A column of groups to be fair to, which the model does not see.
        decimal: `"."` or `","`, where numbers such as 1,234 could be read either way.
        partition: Deals the examples out to new users, as in `"dirichlet:users=100,alpha=0.5"`.
    """
    dealer = Partition(partition) if partition else None
    given = {"user_column": user_column, "target": target, "task": task, "decimal": decimal}
    given["sensitive"] = sensitive
    layout: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    layout |= {key: it for key, it in (("ignore", ignore), ("categorical", categorical)) if it}
    name, paths = _locate(source)

    if paths and _is_table(paths[0]):
        data = _table(paths, name, layout, needs_users=not dealer)
    elif layout:
        raise InputError(f"{source} is not a table, so it takes no {min(layout).replace('_', ' ')}")
    elif paths and "-idx" in paths[0].name:
        data, dealer = named.read_idx(paths, name), dealer or Partition(DEFAULT_PARTITION)
    else:
        data = read_examples(paths, name)
    data = replace(data, public=isinstance(source, str) and _as_name(source) in NAMES)
    return dealer.deal(data) if dealer else data


def _as_name(source: str) -> str:
    return source.lower().replace("_", "-")


def _locate(source: str | PathLike[str]) -> tuple[str, list[Path]]:
    """Return the data's name and its files, fetching those of a published set."""
    if isinstance(source, str) and (name := _as_name(source)) in NAMES:
        return name, named.fetch(name) if name in named.PUBLISHED else []
    path = Path(source).expanduser()
    if path.is_file():
        return path.stem, [path]
    if not path.is_dir():
        raise InputError(f"no such file: {source} (the named data sets are {', '.join(NAMES)})")
    if files := named.local_files(path, named.IDX_FILES) or named.local_files(
        path, named.ADULT_FILES
    ):
        return path.resolve().name, files
    if shards := find_shards(path):
        return path.resolve().name, shards
    raise InputError(f"{source} holds no LEAF JSON, HDF5, MNIST or Adult files; name a file in it")


def _is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        with reading(path):
            return not holds_images(path)
    if suffix not in (*TABLES, *SHARDS, ".npz") and "-idx" not in path.name:
        raise InputError(f"cannot read {path}: expected CSV, TSV, parquet, npz, JSON or HDF5")
    return suffix in TABLES


def _table(paths: list[Path], name: str, layout: dict[str, Any], needs_users: bool) -> Federation:
    from fedrobust.data.tables.reading import Layout, read_table

    header = named.ADULT_HEADER if paths[0].name.endswith(named.ADULT_FILES) else ()
    if header:
        layout = (
            {"target": "income"}
            | ({"user_column": "native-country"} if needs_users else {})
            | layout
        )
    if needs_users and "user_column" not in layout:
        raise InputError(
            f"{paths[0]} is a table: name its columns with --user-column and --target, "
            "or make users with --partition"
        )
    return read_table(paths, name, Layout(**layout), header)
