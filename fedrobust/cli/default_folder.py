"""The folder of a command that names none."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedrobust.errors import InputError


@contextmanager
def named_or_new_folder(named: Path | None, prefix: str = "") -> Iterator[Path]:
    """Yield `named`, or else a new folder in `runs`, which goes again if it is left empty."""
    path = named or _claimed(prefix + time.strftime("%Y%m%d-%H%M%S"))
    try:
        yield path
    finally:
        if not named:
            with suppress(OSError):
                path.rmdir()


def _claimed(name: str) -> Path:
    path, numbers = Path("runs", name), itertools.count(2)
    while True:
        try:
            path.mkdir(parents=True)  # of several processes, only one succeeds
        except FileExistsError:
            path = Path("runs", f"{name}-{next(numbers)}")
        except OSError as error:
            raise InputError(f"cannot create {path}: {error.strerror}") from error
        else:
            return path
