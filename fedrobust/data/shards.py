"""Finds and reads the files of data that is not a table."""

from pathlib import Path

from fedrobust.data import named
from fedrobust.data.cache import converted
from fedrobust.data.federation import Federation
from fedrobust.data.readers import read_npz, read_parquet, read_shards
from fedrobust.errors import reading

SHARDS = (".json", ".h5", ".hdf5")


def find_shards(path: Path) -> list[Path]:
    for folders in ((path / "train", path / "test"), (path / "all_data",), (path,)):
        shards = [
            it
            for folder in folders
            for it in sorted(folder.glob("[!.]*"))
            if it.suffix.lower() in SHARDS
        ]
        if shards:
            return sorted(shards, key=lambda it: it.stem.endswith("_test"))
    return []


def read_examples(paths: list[Path], name: str) -> Federation:
    if not paths:
        if name == "femnist":
            return named.load_femnist()
        from fedrobust.data.glyphs import generate_glyphs

        return generate_glyphs()
    suffix = paths[0].suffix.lower()
    with reading(paths[0]):
        if suffix == ".npz":
            return read_npz(paths[0])
        if suffix == ".parquet":
            return converted(paths, name, lambda: read_parquet(paths[0]))
        return converted(paths, name, lambda: read_shards(paths, name))
