"""Finds the files that a name or a path stands for, and the kind of data in them."""

import re
from enum import Enum, auto
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from fedrobust._util.errors import reading
from fedrobust._util.terminal import notices
from fedrobust.data import cifar, named
from fedrobust.data.array_files import OPTIONS, find_shards, is_idx
from fedrobust.data.image_folders import holds_pictures
from fedrobust.data.plays import is_play
from fedrobust.data.readers import holds_images
from fedrobust.data.tables.folders import TABLES, stem_of, suffix_of, table_files
from fedrobust.errors import InputError

NAMES = ("femnist", "glyphs", *named.PUBLISHED)
# A user's own folder may well have one of these names, and is then what they mean.
YIELDING_NAMES = ("shakespeare", "cifar10", "heart")
JSON_BYTES_SAMPLED = 1 << 16
# An array, or one flat object after another. LEAF's JSON is a single object of lists.
_RECORDS = re.compile(rb"[^\[{]*(\[|\{[^\[]*?\}[\s,\0]*\{)")


class Kind(Enum):
    TABLE = auto()
    ARRAYS = auto()
    PICTURES = auto()
    PLAYS = auto()
    CIFAR = auto()
    HEART = auto()


class Found(NamedTuple):
    """A named set that is cached once converted has no `paths`. Pictures have their folder."""

    kind: Kind
    name: str
    paths: list[Path]
    public: bool = False


def locate(source: str | PathLike[str], target: Any = None) -> Found:
    """Fetch a published set's files. A `target` shows that a table is meant, where in doubt."""
    path = Path(source).expanduser()
    name = source.lower().replace("_", "-") if isinstance(source, str) else ""
    name = name.replace("cifar-10", "cifar10")
    if name in YIELDING_NAMES and _is_users_folder(path):
        notices.print(f"Reading the folder {path.absolute()}, not the named set {name}")
    elif name in NAMES:
        return _named(name)
    if path.is_file():
        return Found(_kind_of([path], target), stem_of(path), [path])
    if not path.is_dir():
        raise InputError(f"no such file: {source} (the named data sets are {', '.join(NAMES)})")
    kind, paths = _in_folder(path, target)
    return Found(kind, path.resolve().name, paths)


def _is_users_folder(path: Path) -> bool:
    """A run folder may be named after its data, and is then locked or has runs."""
    names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    return bool(names) and names.isdisjoint(("lock", "runs"))


def _named(name: str) -> Found:
    kinds = {"adult": Kind.TABLE, "shakespeare": Kind.PLAYS, "heart": Kind.HEART}
    if name == "cifar10":
        return Found(Kind.CIFAR, name, [], public=True)
    paths = named.fetch(name) if name in named.PUBLISHED else []
    return Found(kinds.get(name, Kind.ARRAYS), name, paths, public=True)


def _in_folder(folder: Path, target: Any) -> tuple[Kind, list[Path]]:
    for published in (named.IDX_FILES, named.ADULT_FILES):
        if files := named.local_files(folder, published):
            return _kind_of(files, target), files
    hospitals = named.local_files(folder, named.HEART_FILES)
    if hospitals and not str(target).isdecimal():  # by position, they are tables like any other
        return Kind.HEART, hospitals
    if files := cifar.cifar_files(folder):
        return Kind.CIFAR, files
    shards = find_shards(folder)
    # A JSON file beside tables or pictures describes them. Beside images, a table does.
    if any(not _is_table(it) and (not _is_json(it) or _is_leaf(it)) for it in shards):
        return _kind_of(shards, target), shards
    tables = [it for it in table_files(folder) if _is_table(it)]
    others = tables or shards
    if not (tables and target) and holds_pictures(folder, in_folders=2 if others else 1):
        return Kind.PICTURES, [folder]
    if others:
        return _kind_of(others, target), others
    cifar.require_no_pickles(folder)
    raise InputError(f"{folder} holds no LEAF JSON, HDF5, tables, images or named set's files")


def _kind_of(paths: list[Path], target: Any) -> Kind:
    if cifar.is_archive(paths[0]):
        return Kind.CIFAR
    if target is None and all(map(is_play, paths)):
        return Kind.PLAYS
    return Kind.TABLE if _is_table(paths[0]) else Kind.ARRAYS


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
