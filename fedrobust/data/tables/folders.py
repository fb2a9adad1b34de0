"""Finds the tables in a folder, and what their paths say: whose they are, and which split."""

import re
from pathlib import Path
from typing import NamedTuple

from fedrobust.data.columns import SPLIT_WORDS, SPLITS, TEST, TRAIN
from fedrobust.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
RECORDS = (".jsonl", ".ndjson", ".json")
TABLES = (
    ".csv", ".tsv", ".tab", ".txt", ".data", ".test", ".dat", ".parquet", *RECORDS, *WORKBOOKS
)  # fmt: skip
_SPLIT = re.compile(
    rf"(?:^|[-_. ])({'|'.join(SPLIT_WORDS)})(?:[-_ ]?(?:set|data))?(?:$|[-_. ])", re.IGNORECASE
)
_SHARD = re.compile(r"-\d+-of-\d+.*")
_NOT_DATA = re.compile(r"[._~]|(readme|licen[cs]e|requirements|changelog)\b", re.IGNORECASE)


class Part(NamedTuple):
    """One of a table's files."""

    path: Path
    site: str = ""
    split: str | None = None


def suffix_of(path: Path) -> str:
    """Return the suffix that says what a file holds, which is `.csv` for `.csv.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def table_files(folder: Path) -> list[Path]:
    """Return the tables in a folder and in the two levels below it."""
    paths = [
        path
        for pattern in ("*", "*/*", "*/*/*")
        for path in sorted(it for it in folder.glob(pattern) if suffix_of(it) in TABLES)
    ]
    return [
        path
        for path in paths
        if path.is_file() and not any(map(_NOT_DATA.match, path.relative_to(folder).parts))
    ]


def parts_of(folder: Path, paths: list[Path]) -> list[Part]:
    """Read `north.csv`, `train.csv`, `north_test.csv`, `train/north.csv` or `north/train.csv`."""
    names = {path: _names(path.relative_to(folder)) for path in paths}
    splits = {path: _split_in(names[path]) for path in paths}
    bare = [path for path in paths if any(it.lower() in SPLIT_WORDS for it in names[path])]
    marked = bare or [path for path in paths if splits[path] == TRAIN]
    if not marked and not all(splits.values()):  # a site may be called Val d'Or
        splits = dict.fromkeys(paths)
    elif unmarked := [path for path in paths if not splits[path]]:
        if any(splits[path] != TEST for path in marked):
            raise InputError(
                f"{marked[0]} is part of a split, but {unmarked[0]} is not; put train, validation "
                "or test in its name, or move it out of the folder"
            )
        splits |= dict.fromkeys(unmarked, TRAIN)
    sites = {path: _site(names[path], splits[path]) for path in paths}
    last_names = {site[-1] for site in sites.values() if site}
    if len(last_names) == 1 and min(map(len, sites.values())) > 1:
        sites = {path: site[:-1] for path, site in sites.items()}  # north/data.csv

    seen: dict[tuple[Path, str], Path] = {}
    for path in paths:
        twin = seen.setdefault((path.parent, "/".join(names[path])), path)
        if twin != path:
            raise InputError(f"{twin} and {path} may hold the same rows; keep one in the folder")
    if len(set(splits.values())) == 1:
        return [Part(path, "/".join(sites[path])) for path in paths]
    parts = [Part(path, "/".join(sites[path]), splits[path]) for path in paths]
    return [part for split in SPLITS for part in parts if part.split == split]


def _names(relative: Path) -> list[str]:
    extra = [TEST] if suffix_of(relative) == ".test" else []
    return [*relative.parent.parts, stem_of(relative), *extra]


def _split_in(names: list[str]) -> str | None:
    whole = [name for name in names if name.lower() in SPLIT_WORDS]
    found = [match[1] for name in whole or names if (match := _SPLIT.search(name))]
    return SPLIT_WORDS[found[-1].lower()] if found else None


def _site(names: list[str], split: str | None) -> list[str]:
    def without_split(match: re.Match[str]) -> str:
        return "_" if SPLIT_WORDS[match[1].lower()] == split else match[0]

    rest = [_SPLIT.sub(without_split, _SHARD.sub("", name)).strip("_") for name in names]
    return [name for name in rest if name]
