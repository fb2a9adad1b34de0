"""Finds and reads the files of data that is not a table."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedrobust._util.errors import reading
from fedrobust._util.terminal import notices
from fedrobust.data import named
from fedrobust.data.cache import converted
from fedrobust.data.columns import SPLIT_WORDS
from fedrobust.data.federation import Federation
from fedrobust.data.leaf import read_shards
from fedrobust.data.readers import holds_images, read_npz, read_parquet
from fedrobust.errors import InputError

SHARDS = (".json", ".h5", ".hdf5")
# By suffix, the options of `load` that a format takes.
OPTIONS = {
    **dict.fromkeys((*SHARDS, ".npz"), ("task",)),
    ".parquet": ("task", "user_column", "target", "image_size"),
}


def find_shards(path: Path) -> list[Path]:
    """Return a folder's files of examples, or nothing if it may hold tables."""
    by_split = [path / word for word in SPLIT_WORDS]
    for folders in (by_split, [path], [path / "data"]):
        parquets = _files(folders, (".parquet",))
        if any(map(holds_images, parquets)):
            return parquets
    shards = (
        _files(by_split, SHARDS)
        or _files([path / "all_data"], SHARDS)
        or _files(by_split, (".npz",))  # PFLlib's, which has a config.json above them
        or _files([path], SHARDS)
    )
    return sorted(_without_subsets(shards), key=lambda it: it.stem.endswith("_test"))


def _files(folders: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    files = (file for folder in folders for file in sorted(folder.glob("[!.]*")))
    return [file for file in files if file.suffix.lower() in suffixes]


def _without_subsets(shards: list[Path]) -> list[Path]:
    """TFF unpacks EMNIST's digits beside the whole set, which has them too."""
    whole = [shard for shard in shards if not shard.name.startswith("fed_emnist_digitsonly_")]
    if whole == shards or not any(shard.name.startswith("fed_emnist_") for shard in whole):
        return shards
    notices.print("Left out fed_emnist_digitsonly_*, whose digits are also in fed_emnist_*.")
    return whole


def is_idx(path: Path) -> bool:
    return bool(re.search(r"-idx\d.ubyte", path.name))


def require_options(name: str, given: Iterable[str], taken: Iterable[str], hint: str = "") -> None:
    unknown = set(given).difference(taken)
    if "image_size" in unknown:
        raise InputError(
            f"{name} is not a folder or parquet file of images, so takes no image size"
        )
    if unknown:
        option = min(unknown).replace("_", " ")
        raise InputError(f"{name} is not a table, so it takes no {option}{hint}")


def read_examples(
    paths: list[Path], name: str, *, needs_users: bool = False, **layout: Any
) -> Federation:
    """Read these files, or without any the named set."""
    suffix = paths[0].suffix.lower() if paths else ""
    hint = "; a table in JSON has one object a row" if suffix == ".json" else ""
    require_options(name, layout, OPTIONS.get(suffix, ("task",)), hint)
    if not paths:
        if name == "femnist":
            return named.load_femnist()
        from fedrobust.data.glyphs import generate_glyphs

        return generate_glyphs()
    if is_idx(paths[0]):
        return named.read_idx(paths, name)
    with reading(paths[0]):
        if suffix == ".npz":
            data = read_npz(paths[0], needs_users=needs_users, **layout)
            if len(paths) > 1:
                raise InputError("it is one of several npz files; join them in one, or name one")
            return data
        if suffix == ".parquet":
            layout["needs_users"] = needs_users
        read = read_parquet if suffix == ".parquet" else read_shards
        return converted(paths, name, layout, lambda: read(paths, name, **layout))
