"""Handwriting by writer, as npz, Hugging Face parquet, LEAF JSON or TensorFlow Federated HDF5."""

import io
import json
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.progress import MofNCompleteColumn

from fedrobust.data.federation import Federation, group_by_user, require_size
from fedrobust.errors import InputError, reading
from fedrobust.terminal import progress_bar

RowFilter = Callable[[NDArray[np.str_]], NDArray[np.bool_]]
# A writer's id, images and labels.
_Writer = tuple[str, NDArray[np.uint8], NDArray[Any]]
SIDE = 28
ROWS_PER_BATCH = 8192


def read_npz(path: Path) -> Federation:
    """Read `images`, `labels` and `writer`, an index into `writer_names` where that is present."""
    if not zipfile.is_zipfile(path):
        raise InputError("it is empty, cut short or not an npz archive")
    with np.load(path, allow_pickle=False) as archive:
        _require(("images", "labels", "writer"), archive.files, "array")
        require_size(0, sum(member.file_size for member in archive.zip.infolist()))
        writers = archive["writer"]
        if "writer_names" in archive:
            names = archive["writer_names"]
            if not np.isin(writers, np.arange(len(names))).all():
                raise InputError("'writer' must hold positions in 'writer_names'")
            writers = names[writers.astype(np.int64)]
        images = archive["images"]
        images = images[:, None] if images.ndim == 3 else images
        return Federation.from_arrays(images, archive["labels"], writers, path.stem)


def holds_images(path: Path) -> bool:
    from pyarrow import parquet

    return "image" in parquet.read_schema(path).names


def read_parquet(path: Path, keep: RowFilter | None = None) -> Federation:
    """Read `image`, `character` and `writer_id`, decoding only the rows that `keep` selects."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file, progress_bar(MofNCompleteColumn()) as bar:
        _require(("image", "character", "writer_id"), file.schema_arrow.names, "column")
        table = file.read(columns=["character", "writer_id"])
        for column in table.column_names:
            if table[column].null_count or not len(table):
                raise InputError(f"column {column!r} has empty cells, or none")
        writers = table["writer_id"].to_numpy().astype(str)
        rows = np.flatnonzero(keep(writers)) if keep else np.arange(len(table))
        # Each image goes straight to its place, so that the set is never held twice.
        rows = rows[group_by_user(writers[rows])[2]]
        places = np.full(len(table), -1)
        places[rows] = np.arange(len(rows))
        images, done = np.empty(0, np.uint8), 0
        task = bar.add_task("Decoding images", total=len(table))
        for batch in file.iter_batches(ROWS_PER_BATCH, columns=["image"]):
            its_places = places[done : (done := done + len(batch))]
            if (its_places >= 0).any():
                decoded = _decode(batch.filter(its_places >= 0)["image"])
                if not images.size:
                    require_size(len(rows), len(rows) * decoded[0].size)
                    images = np.empty((len(rows), 1, *decoded.shape[1:]), np.uint8)
                images[its_places[its_places >= 0], 0] = decoded
            bar.update(task, completed=done)
    labels = table["character"].to_numpy()[rows]
    return Federation.from_arrays(images, labels, writers[rows], path.stem)


def _decode(cells: Any) -> NDArray[np.uint8]:
    from PIL import Image

    pixels, sizes = [], set()
    for cell in cells.to_pylist():
        if not (isinstance(cell, dict) and cell.get("bytes")):
            raise InputError("column 'image' has a cell without `bytes`")
        image = Image.open(io.BytesIO(cell["bytes"]), formats=("PNG", "JPEG", "BMP", "WEBP"))
        pixels.append((image if image.mode == "L" else image.convert("L")).tobytes())
        sizes.add(image.size)
    if len(sizes) > 1:
        raise InputError(f"its images differ in size: {min(sizes)} and {max(sizes)}")
    return np.frombuffer(b"".join(pixels), np.uint8).reshape(len(pixels), *sizes.pop()[::-1])


def read_shards(paths: Sequence[Path], name: str) -> Federation:
    """Read JSON or HDF5 files. A writer who is in several gets the images of all."""
    writers: list[_Writer] = []
    for path in paths:
        with reading(path):
            writers += _leaf_writers(path) if path.suffix.lower() == ".json" else _tff_writers(path)
    with reading(paths[0]):
        if not any(len(labels) for _, _, labels in writers):
            raise InputError("it has no examples")
        ids, images, labels = zip(*sorted(writers, key=lambda writer: writer[0]), strict=True)
        owners = np.repeat(ids, [len(part) for part in labels])
        filled = [part for part in labels if len(part)]
        return Federation.from_arrays(np.concatenate(images), np.concatenate(filled), owners, name)


def _leaf_writers(path: Path) -> Iterator[_Writer]:
    require_size(0, 4 * path.stat().st_size)
    shard = json.loads(path.read_bytes())
    _require(("user_data",), shard if isinstance(shard, dict) else (), "key")
    for user, theirs in shard["user_data"].items():
        _require(("x", "y"), theirs, f"key, for user {user},")
        yield _writer(user, theirs["x"], theirs["y"])


def _tff_writers(path: Path) -> Iterable[_Writer]:
    if not find_spec("h5py"):
        raise InputError("HDF5 needs h5py; install this package's hdf5 extra")
    import h5py

    with h5py.File(path) as file:
        _require(("examples",), list(file), "group")
        for user, theirs in file["examples"].items():
            _require(("pixels", "label"), list(theirs), f"data set, for user {user},")
            yield _writer(user, theirs["pixels"][()], theirs["label"][()])


def _writer(user: str, x: ArrayLike, y: ArrayLike) -> _Writer:
    """These formats hold bytes divided by 255."""
    pixels, labels = np.asarray(x, np.float32), np.asarray(y)
    if pixels.size != len(labels) * SIDE**2 or not ((pixels >= 0) & (pixels <= 1)).all():
        raise InputError(f"user {user} must have {SIDE**2} numbers from 0 to 1 for each label")
    return user, (pixels * 255).round().astype(np.uint8).reshape(-1, 1, SIDE, SIDE), labels


def _require(wanted: tuple[str, ...], present: Collection[str], kind: str) -> None:
    for name in wanted:
        if name not in present:
            raise InputError(f"it has no {kind} {name!r}, only {', '.join(present) or 'nothing'}")
