"""Data sets that are slow to convert, kept in a form that opens at once."""

import hashlib
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedrobust._util.errors import reading
from fedrobust._util.files import atomic_write
from fedrobust._util.terminal import notices
from fedrobust.data.download import cache_folder
from fedrobust.data.federation import Federation
from fedrobust.errors import WriteError

MIN_BYTES = 4 << 20
# Raise this whenever the same files come to be read differently.
READERS_VERSION = 4
OPTIONAL_ARRAYS = ("splits", "given_rows")


def converted(
    paths: Sequence[Path],
    name: str,
    options: dict[str, Any],
    convert: Callable[[], Federation],
    folder: Path | None = None,
) -> Federation:
    """Convert users' files, once for as long as they and the reader's options stay the same.

    A `folder` that holds them all has one entry, however its files come and go.
    """
    stats = []
    for path in paths:
        with reading(path):
            stats.append(path.stat())
    if sum(stat.st_size for stat in stats) < MIN_BYTES:
        return convert()
    key = _digest([path.resolve() for path in ([folder] if folder else paths)])
    versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    # A link's own name gives its split, and a picture's folders its class and user.
    if folder:
        names: list[object] = [path.parts[len(folder.parts) :] for path in paths]
    else:
        names = [path.absolute().parts[-2:] for path in paths]
    stamp = _digest((READERS_VERSION, sorted(options.items()), names, versions))
    return cached(key, stamp, name, convert)


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def cached(key: str, stamp: str, name: str, convert: Callable[[], Federation]) -> Federation:
    """Open the entry under `key` if it has this stamp, and else make it anew."""
    folder = cache_folder() / "converted"
    index = folder / f"{key}.npz"
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(index) as saved,
    ):
        if saved["stamp"] == stamp:
            features = np.asarray(np.load(folder / f"{key}-{saved['fingerprint']}.npy", "c"))
            labels, users, offsets = saved["labels"], saved["users"], saved["offsets"]
            optional = {key: saved.get(key) for key in OPTIONAL_ARRAYS}
            is_text = bool(saved["is_text"])
            data = Federation(features, labels, users, offsets, name, is_text=is_text, **optional)
            vars(data)["fingerprint"] = str(saved["fingerprint"])
            return data
    data = convert()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # the originals may be private
        for outdated in folder.glob(f"{key}-*.npy"):
            outdated.unlink(missing_ok=True)
        with atomic_write(folder / f"{key}-{data.fingerprint}.npy") as scratch:
            np.save(scratch, data.features)
        with atomic_write(index) as scratch:
            arrays = {"labels": data.labels, "users": data.users, "offsets": data.offsets}
            arrays["is_text"] = np.array(data.is_text)
            optional = {key: getattr(data, key) for key in OPTIONAL_ARRAYS}
            arrays |= {key: array for key, array in optional.items() if array is not None}
            np.savez(scratch, stamp=stamp, fingerprint=data.fingerprint, **arrays)  # type: ignore[arg-type]
    except (OSError, WriteError) as error:
        notices.print(f"Not cached: {error}", style="yellow")
    return data
