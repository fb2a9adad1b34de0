"""Finding a column by what a user calls it."""

import re
import unicodedata
from collections.abc import Sequence

from fedrobust.errors import InputError

MAX_NAMES_SHOWN = 30


def loose(name: str) -> str:
    """Drop what differs between savings of one header: case, spacing and separators."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def position_of(column: str | int, names: Sequence[str]) -> int:
    """Find a column by its name, or else by its position counted from 1."""
    text = str(column).strip()
    found = [index for index, name in enumerate(names) if name == text]
    found = found or [index for index, name in enumerate(names) if loose(name) == loose(text)]
    if len(found) > 1:
        raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both called {text!r}")
    if found:
        return found[0]
    if text.isdecimal() and 1 <= int(text) <= len(names):
        return int(text) - 1
    raise InputError(f"it has no column {text!r}; its columns are: {listed(names)}")


def listed(names: Sequence[str]) -> str:
    more = ["..."] if len(names) > MAX_NAMES_SHOWN else []
    return ", ".join([*names[:MAX_NAMES_SHOWN], *more])
