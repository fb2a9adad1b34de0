"""Images by user, as npz or Hugging Face parquet."""

import zipfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.progress import MofNCompleteColumn

from fedrobust._util.errors import reading
from fedrobust._util.indices import Indices
from fedrobust._util.terminal import progress_bar
from fedrobust.data.columns import TEST, TRAIN, group_by_user, require_size
from fedrobust.data.federation import Federation
from fedrobust.data.file_splits import splits_of_files
from fedrobust.data.labels import CLASSIFICATION, task_of_images
from fedrobust.errors import InputError

RowFilter = Callable[[NDArray[np.str_]], NDArray[np.bool_]]
ROWS_PER_BATCH = 8192
IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("character", "label", "fine_label", "labels")
USER_COLUMNS = ("writer_id", "user_id", "client_id", "writer", "user", "client")


def read_npz(path: Path, task: str | None = None, needs_users: bool = True) -> Federation:
    """Read `images`, `labels` and `writer`, or else `x`, `y` and `users`.

    `writer_names`, and `is_test` or `split`, are read where present.
    """
    if not zipfile.is_zipfile(path):
        raise InputError("it is empty, cut short or not an npz archive")
    with np.load(path, allow_pickle=False) as archive:
        require_size(0, sum(member.file_size for member in archive.zip.infolist()))
        if archive.files == ["data"]:
            _array(archive, "data")  # PFLlib's layout, whose real obstacle is the pickle
        is_plain = "images" not in archive and "x" in archive
        x, y, user = ("x", "y", "users") if is_plain else ("images", "labels", "writer")
        require_names((x, y, user) if needs_users else (x, y), archive.files, "array")
        inputs, labels = _array(archive, x), _array(archive, y)
        owners = _array(archive, user) if user in archive else np.zeros(len(labels), int)
        if "writer_names" in archive:
            names = _array(archive, "writer_names")
            if not np.isin(owners, np.arange(len(names))).all():
                raise InputError(f"{user!r} must hold positions in 'writer_names'")
            owners = names[owners.astype(np.int64)]
        split = _array(archive, "split") if is_plain and "split" in archive else None
        if "is_test" in archive:
            split = _split(_array(archive, "is_test"), len(labels))
    inputs = inputs[:, None] if inputs.ndim == 3 and not is_plain else inputs
    if inputs.ndim == 4 and labels.size == len(labels):
        task = task or task_of_images(labels)
    return Federation.from_arrays(inputs, labels, owners, path.stem, task=task, split=split)


def _array(archive: Any, name: str) -> NDArray[Any]:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"its array {name!r} is pickled, as in PFLlib's files, and unpickling can run any code "
            "(allow_pickle=False). Save plain arrays images, labels and writer in one npz file, "
            "or pass them to Federation.from_arrays"
        ) from None


def _split(is_test: NDArray[Any], rows: int) -> NDArray[np.str_] | None:
    if is_test.shape != (rows,) or not np.isin(is_test, (0, 1)).all():
        raise InputError(f"'is_test' must hold true or false for each of the {rows} images")
    return np.where(is_test, TEST, TRAIN) if is_test.any() and not is_test.all() else None


def holds_images(path: Path) -> bool:
    with reading(path):
        return _image_column(path) is not None


def _image_column(path: Path) -> str | None:
    from pyarrow import parquet, types

    for field in parquet.read_schema(path):
        encoded = types.is_binary(field.type) or types.is_large_binary(field.type)
        if field.name in IMAGE_COLUMNS and (encoded or types.is_struct(field.type)):
            return str(field.name)
    return None


def read_parquet(
    paths: Sequence[Path],
    name: str,
    *,
    user_column: str | int | None = None,
    target: str | int | list[str | int] | None = None,
    task: str | None = None,
    image_size: int | None = None,
    needs_users: bool = True,
    keep: RowFilter | None = None,
) -> Federation:
    """Read images, decoding only the rows that `keep` selects by their user.

    Files that name no users give one user, unless `needs_users`.
    """
    from pyarrow import parquet

    if isinstance(target, list):
        raise InputError("a parquet file of images takes one --target column")
    splits = splits_of_files(paths)
    with reading(paths[0]):
        columns = parquet.read_schema(paths[0]).names
        label = _chosen(columns, target, LABEL_COLUMNS)
        user = _chosen(columns, user_column, USER_COLUMNS)
        if label is None:
            raise InputError(f"name its labels with --target; it has {', '.join(columns)}")
        if user is None and needs_users:
            raise InputError(
                "name its users with --user-column, or make users with --partition; "
                f"it has {', '.join(columns)}"
            )
    labels_by_file = [_cells(path, label) for path in paths]
    labels = np.concatenate(labels_by_file)
    owners = np.zeros(len(labels), np.int64).astype(str)
    if user:
        owners = np.concatenate([_cells(path, user).astype(str) for path in paths])
    with reading(paths[0]):
        if not len(labels):
            raise InputError("it has no examples")
        if labels.dtype.kind not in "biuf":
            raise InputError(f"column {label!r} must hold numbers; number the classes from 0")
    if label in LABEL_COLUMNS and labels.dtype.kind != "f":
        task = task or CLASSIFICATION
    rows = np.flatnonzero(keep(owners)) if keep else np.arange(len(labels))
    # Each image goes straight to its place, so that the set is never held twice.
    rows = rows[group_by_user(owners[rows])[2]]
    images = _images(paths, rows, len(labels), image_size)
    split = np.repeat(splits, list(map(len, labels_by_file)))[rows] if splits else None
    with reading(paths[0]):
        data = Federation.from_arrays(
            images, labels[rows], owners[rows], name, task=task, split=split
        )
    return replace(data, given_rows=rows)


def _chosen(columns: list[str], given: str | int | None, usual: tuple[str, ...]) -> str | None:
    if given is None:
        return next((name for name in usual if name in columns), None)
    by_position = {str(position): name for position, name in enumerate(columns, 1)}
    name = str(given) if given in columns else by_position.get(str(given), str(given))
    require_names((name,), columns, "column")
    return name


def _cells(path: Path, column: str) -> NDArray[Any]:
    from pyarrow import parquet

    with reading(path), parquet.ParquetFile(path) as file:
        require_names((column,), file.schema_arrow.names, "column")
        cells = file.read(columns=[column])[column]
        if cells.null_count:
            raise InputError(f"column {column!r} has empty cells")
        return np.asarray(cells.to_numpy())


def _images(
    paths: Sequence[Path], rows: Indices, total: int, side: int | None
) -> NDArray[np.uint8]:
    """Decode these rows, which are counted through all the files."""
    from pyarrow import parquet

    from fedrobust.data.pictures import Pictures

    places = np.full(total, -1)
    places[rows] = np.arange(len(rows))
    pictures, done = None, 0
    with progress_bar(MofNCompleteColumn()) as bar:
        progress = bar.add_task("Decoding images", total=total)
        for path in paths:
            with reading(path), parquet.ParquetFile(path) as file:
                column = _image_column(path)
                if column is None:
                    raise InputError(f"it has no images in a column {' or '.join(IMAGE_COLUMNS)}")
                for batch in file.iter_batches(ROWS_PER_BATCH, columns=[column]):
                    its_places = places[done : done + len(batch)]
                    wanted = its_places >= 0
                    if wanted.any():
                        cells = batch.filter(wanted)[column].to_pylist()
                        pictures = pictures or Pictures(len(rows), cells[0], side)
                        decoded = [pictures.decode(cell) for cell in cells]
                        pictures.put(its_places[wanted], pictures.stacked(decoded))
                    done += len(batch)
                    bar.update(progress, completed=done)
    if pictures is None:
        raise InputError(f"{paths[0]} has no images to keep")
    return pictures.pixels


def require_names(wanted: tuple[str, ...], present: Collection[str], kind: str) -> None:
    for name in wanted:
        if name not in present:
            raise InputError(f"it has no {kind} {name!r}, only {', '.join(present) or 'nothing'}")
