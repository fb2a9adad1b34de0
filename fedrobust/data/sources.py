"""Turns a name, a path or a data frame into a federation.

`_locate` finds the files, and `_is_table` sends them to `tables.reading` or to `shards`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from fedrobust._util.errors import reading
from fedrobust.data import named
from fedrobust.data.array_files import OPTIONS, find_shards, is_idx, read_examples
from fedrobust.data.federation import TEST, TRAIN, Federation
from fedrobust.data.partition import Partition
from fedrobust.data.readers import holds_images
from fedrobust.data.tables.folders import TABLES, Part, parts_of, stem_of, suffix_of, table_files
from fedrobust.data.tables.format1 import Rereadable
from fedrobust.errors import InputError

NAMES = ("femnist", "glyphs", *named.PUBLISHED)
DEFAULT_PARTITION = "dirichlet"
JSON_BYTES_SAMPLED = 1 << 16
# An array, or one flat object after another. LEAF's JSON is a single object of lists.
_RECORDS = re.compile(rb"[^\[{]*(\[|\{[^\[]*?\}[\s,\0]*\{)")


def load(
    source: Any,
    *,
    user_column: str | int | None = None,
    target: str | int | None = None,
    task: str | None = None,
    ignore: Sequence[str | int] = (),
    keep: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    sensitive: str | int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    partition: str | None = None,
) -> Federation:
    """Load a named data set, which is downloaded once, a file, a folder or a data frame.

    Args:
        source: `"femnist"`, `"mnist"`, `"fashion-mnist"`, `"adult"`, `"glyphs"`, a path, or a
            table in memory: a data frame, columns by name, or a list of dicts.
        user_column: In a table, whose row it is. Columns are names, or positions counted from 1.
        target: In a table, what to predict.
        task: `"classification"` or `"regression"`, where the target could be either.
        ignore: Columns to leave out.
        keep: Inputs that would be left out as identifiers or row numbers.
        categorical: Columns whose numbers are codes, not quantities.
        sensitive: A column of groups to be fair to, which the model does not see.
        decimal: `"."` or `","`, where numbers such as 1,234 could be read either way.
        encoding: A text file's, such as `"cp1252"`. By default it is detected.
        sheet: A workbook's. By default, the one that has these columns.
        partition: Deals the examples out to new users, as in `"dirichlet:users=100,alpha=0.5"`.
    """
    scheme = Partition(partition) if partition else None
    given = {"user_column": user_column, "target": target, "task": task, "decimal": decimal}
    given |= {"sensitive": sensitive, "encoding": encoding, "sheet": sheet}
    layout: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    lists = {"ignore": _as_list(ignore), "keep": _as_list(keep)}
    lists["categorical"] = _as_list(categorical)
    layout |= {key: columns for key, columns in lists.items() if columns}
    if not isinstance(source, str | PathLike):
        return _frame(source, layout, scheme)
    name, paths = _locate(source)
    public = isinstance(source, str) and _as_name(source) in NAMES

    if paths and _is_table(paths[0]):
        parts = _parts(Path(source).expanduser(), paths)
        data = _table(parts, name, layout, scheme)
        parts = [part._replace(path=part.path.absolute()) for part in parts]
        reread = partial(_table, parts, name, layout | {"literal": True}, scheme)
        return Rereadable.of(replace(data, public=public), reread)
    if paths and is_idx(paths[0]):
        scheme = scheme or Partition(DEFAULT_PARTITION)
    data = read_examples(paths, name, needs_users=not scheme, **layout)
    vars(data)["public"] = public  # in place, to keep a cached set's known fingerprint
    return scheme.deal(data) if scheme else data


def _as_list(columns: Any) -> list[str | int]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str | int) else list(columns)


def _as_name(source: str) -> str:
    return source.lower().replace("_", "-")


def _locate(source: str | PathLike[str]) -> tuple[str, list[Path]]:
    """Return the data's name and its files, fetching those of a published set."""
    name = _as_name(source) if isinstance(source, str) else ""
    if name in NAMES:
        return name, named.fetch(name) if name in named.PUBLISHED else []
    path = Path(source).expanduser()
    if path.is_file():
        return stem_of(path), [path]
    if not path.is_dir():
        raise InputError(f"no such file: {source} (the named data sets are {', '.join(NAMES)})")
    for published in (named.IDX_FILES, named.ADULT_FILES):
        if files := named.local_files(path, published):
            return path.resolve().name, files
    shards = find_shards(path)
    examples = [it for it in shards if not _is_table(it)]
    tables = [it for it in table_files(path) if _is_table(it)]
    # A JSON file beside tables describes them. Beside images, a table does.
    if tables and all(_is_json(it) and not _is_leaf(it) for it in examples):
        return path.resolve().name, tables
    if shards:
        return path.resolve().name, shards
    raise InputError(f"{source} holds no LEAF JSON, HDF5, tables, MNIST or Adult files")


def _is_table(path: Path) -> bool:
    suffix = suffix_of(path)
    if suffix == ".parquet":
        return not holds_images(path)
    if _is_json(path):
        return bool(_RECORDS.match(_start_of(path)))
    if suffix not in (*TABLES, *OPTIONS) and not is_idx(path):
        suffixes = " ".join(dict.fromkeys((*TABLES, *OPTIONS)))
        raise InputError(f"cannot read {path}: expected CSV or another of {suffixes}")
    return suffix in TABLES


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _is_leaf(path: Path) -> bool:
    return bool(re.search(rb'"(users|user_data|num_samples)"', _start_of(path)))


def _start_of(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(JSON_BYTES_SAMPLED)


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
