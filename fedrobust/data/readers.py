"""Readers for handwriting by writer: `.npz` archives and Hugging Face's FEMNIST parquet."""

import io
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.progress import MofNCompleteColumn

from fedrobust.data.federation import Federation
from fedrobust.errors import InputError, first_line
from fedrobust.terminal import progress_bar

RowFilter = Callable[[NDArray[np.str_]], NDArray[np.bool_]]


def read_file(path: Path) -> Federation:
    readers: dict[str, Callable[[Path], Federation]] = {".npz": read_npz, ".parquet": read_parquet}
    reader = readers.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"cannot read {path}: expected a {' or '.join(readers)} file")
    try:
        return reader(path)
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def read_npz(path: Path) -> Federation:
    """Read `images`, `labels` and `writer`, an index into `writer_names` where that is present."""
    if not zipfile.is_zipfile(path):
        raise InputError("it is empty, cut short or not an npz archive")
    with np.load(path, allow_pickle=False) as archive:
        _require(("images", "labels", "writer"), archive.files, "array")
        writers = archive["writer"]
        if "writer_names" in archive:
            names = archive["writer_names"]
            if not np.isin(writers, np.arange(len(names))).all():
                raise InputError("'writer' must hold positions in 'writer_names'")
            writers = names[writers.astype(np.int64)]
        images = _with_channel_axis(archive["images"])
        return Federation.from_arrays(images, archive["labels"], writers, path.stem)


def write_npz(federation: Federation, path: Path) -> None:
    np.savez(
        path,
        images=federation.features,
        labels=federation.labels,
        writer=np.repeat(np.arange(len(federation.users)), federation.sizes),
        writer_names=federation.users,
    )


def read_parquet(path: Path, keep: RowFilter | None = None) -> Federation:
    """Read `image`, `character` and `writer_id`, decoding only the rows that `keep` selects."""
    from PIL import Image
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        columns = ("image", "character", "writer_id")
        _require(columns, file.schema_arrow.names, "column")
        table = file.read(columns=columns).flatten()
    _require(("image.bytes",), table.column_names, "column")
    for column in ("image.bytes", "character", "writer_id"):
        if table[column].null_count:
            raise InputError(f"column {column!r} has empty cells")
    if keep:
        table = table.filter(keep(table["writer_id"].to_numpy().astype(str)))
    with progress_bar(MofNCompleteColumn()) as bar:
        encoded = bar.track(table["image.bytes"], description="Decoding images")
        images = [np.asarray(Image.open(io.BytesIO(cell.as_py())).convert("L")) for cell in encoded]
    return Federation.from_arrays(
        _with_channel_axis(np.stack(images)),
        table["character"].to_numpy(),
        table["writer_id"].to_numpy(),
        path.stem,
    )


def _require(wanted: tuple[str, ...], present: Collection[str], kind: str) -> None:
    for name in wanted:
        if name not in present:
            raise InputError(f"it has no {kind} {name!r}, only {', '.join(present) or 'nothing'}")


def _with_channel_axis(images: NDArray[Any]) -> NDArray[Any]:
    return images[:, None] if images.ndim == 3 else images
