"""CIFAR-10's binary version, as an archive or unpacked."""

import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from fedrobust._util.errors import first_line, reading
from fedrobust.data import named
from fedrobust.data.cache import cached, converted
from fedrobust.data.columns import TEST, TRAIN, require_size
from fedrobust.data.federation import Federation
from fedrobust.data.labels import CLASSIFICATION
from fedrobust.errors import InputError

BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
PICKLED_BATCH = "data_batch_1"
ARCHIVES = (".tar.gz", ".tgz", ".tar")
SHAPE, CLASSES = (3, 32, 32), 10
RECORD_BYTES = 1 + 3 * 32 * 32
_PICKLES = (
    "it is CIFAR-10's Python version, and unpickling can run any code; "
    f"use the name cifar10, or {named.CIFAR_ARCHIVE}"
)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES)


def cifar_files(folder: Path) -> list[Path]:
    """Return the batches or the archive that a folder holds, if it does."""
    return (
        named.local_files(folder, BATCHES)
        or named.local_files(folder / "cifar-10-batches-bin", BATCHES)
        or named.local_files(folder, (named.CIFAR_ARCHIVE,))
    )


def require_no_pickles(folder: Path) -> None:
    with reading(folder):
        if any((it / PICKLED_BATCH).exists() for it in (folder, folder / "cifar-10-batches-py")):
            raise InputError(_PICKLES)


def load_cifar(paths: Sequence[Path], name: str) -> Federation:
    """Read these files, or without any the published archive, as one user."""
    if paths:
        return converted(paths, name, {}, lambda: _read(paths, name))
    checksum = named.PUBLISHED[name][2][0]
    return cached(name, checksum, name, lambda: _read(named.fetch(name), name))


def _read(paths: Sequence[Path], name: str) -> Federation:
    with reading(paths[0] if is_archive(paths[0]) else paths[0].parent):
        batches = dict(_members(paths[0]) if is_archive(paths[0]) else _files(paths))
        for batch in BATCHES:
            if batch not in batches:
                raise InputError(f"it has no {batch}, so it is not CIFAR-10; unpack it first")
            if not batches[batch] or len(batches[batch]) % RECORD_BYTES:
                raise InputError(f"{batch} is cut short")
        records = [np.frombuffer(batches[it], np.uint8).reshape(-1, RECORD_BYTES) for it in BATCHES]
        labels = np.concatenate([part[:, 0] for part in records])
        if labels.max() >= CLASSES:
            raise InputError(f"it has the label {labels.max()}, so it is not CIFAR-10")
        images = np.concatenate([part[:, 1:] for part in records]).reshape(-1, *SHAPE)
        tested = len(records[-1])
        split = np.repeat([TRAIN, TEST], [len(labels) - tested, tested])
        owners = np.zeros(len(labels), int)
        return Federation.from_arrays(
            images, labels, owners, name, task=CLASSIFICATION, split=split
        )


def _files(paths: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
    require_size(0, sum(path.stat().st_size for path in paths))
    return ((path.name, path.read_bytes()) for path in paths)


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    """Read the batches from the stream. Nothing is written to the paths that they name."""
    total_bytes = 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                total_bytes += member.size
                require_size(0, total_bytes)
                name = PurePosixPath(member.name).name
                if name == PICKLED_BATCH:
                    raise InputError(_PICKLES)
                if name in BATCHES and member.isfile() and (file := archive.extractfile(member)):
                    yield name, file.read()
    except tarfile.TarError as error:
        raise InputError(f"it is damaged, or not a tar archive ({first_line(error)})") from None
