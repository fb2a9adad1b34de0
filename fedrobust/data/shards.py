"""Finds and reads the files of data that is not a table."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedrobust.data import named
from fedrobust.data.cache import converted
from fedrobust.data.federation import Federation
from fedrobust.data.file_splits import SPLIT_WORDS
from fedrobust.data.leaf import read_shards
from fedrobust.data.readers import holds_images, read_npz, read_parquet
from fedrobust.errors import InputError, reading
from fedrobust.terminal import notices

SHARDS = (".json", ".h5", ".hdf5")


def find_shards(path: Path) -> list[Path]:
    """Return a folder's files of examples, or nothing if it may hold tables."""
    by_split = [path / word for word in SPLIT_WORDS]
    for folders in (by_split, [path], [path / "data"]):
        parquets = _files(folders, (".parquet",))
        if any(map(_holds_images, parquets)):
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


def _holds_images(path: Path) -> bool:
    with reading(path):
        return holds_images(path)


def _without_subsets(shards: list[Path]) -> list[Path]:
    """TFF unpacks EMNIST's digits beside the whole set, which has them too."""
    whole = [shard for shard in shards if not shard.name.startswith("fed_emnist_digitsonly_")]
    if whole == shards or not any(shard.name.startswith("fed_emnist_") for shard in whole):
        return shards
    notices.print("Left out fed_emnist_digitsonly_*, whose digits are also in fed_emnist_*.")
    return whole


def read_examples(
    paths: list[Path], name: str, *, needs_users: bool = False, **layout: Any
) -> Federation:
    """Read these files, or without any the named set.

    `layout` may have `task`, and for parquet also `user_column` and `target`.
    """
    suffix = paths[0].suffix.lower() if paths else ""
    allowed = {"": (), ".parquet": ("task", "user_column", "target")}.get(suffix, ("task",))
    if unknown := set(layout).difference(allowed):
        raise InputError(f"{name} is not a table, so it takes no {min(unknown).replace('_', ' ')}")
    if not paths:
        if name == "femnist":
            return named.load_femnist()
        from fedrobust.data.glyphs import generate_glyphs

        return generate_glyphs()
    with reading(paths[0]):
        if suffix == ".npz":
            data = read_npz(paths[0], **layout)
            if len(paths) > 1:
                raise InputError("it is one of several npz files; join them in one, or name one")
            return data
        if suffix == ".parquet":
            layout["needs_users"] = needs_users
        read = read_parquet if suffix == ".parquet" else read_shards
        return converted(paths, name, layout, lambda: read(paths, name, **layout))
