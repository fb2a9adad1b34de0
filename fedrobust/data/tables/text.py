"""Turns a file's bytes into text, if there is room for it."""

import gzip
import math
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer

from fedrobust.errors import InputError
from fedrobust.memory import usable_memory
from fedrobust.terminal import notices

MEMORY_PER_BYTE_OF_TEXT = 8
# What Excel writes: Unicode, or the code page of the system that it runs on. The likelier first.
ENCODINGS = [
    "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "cp1250", "cp1251", "cp932", "gb18030",
    "cp949", "cp950",
]  # fmt: skip


def require_room(size: int) -> None:
    if size > _max_text_bytes():
        raise InputError(
            f"its text is over the limit of {_max_text_bytes() / 1e9:,.1f} GB, "
            "an eighth of this machine's memory; use parquet"
        )


def _max_text_bytes() -> int:
    return usable_memory() // MEMORY_PER_BYTE_OF_TEXT


def read_text(path: Path, encoding: str | None, candidates: Sequence[str]) -> str:
    require_room(path.stat().st_size)
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            content = file.read(_max_text_bytes() + 1)
        require_room(len(content))
    else:
        content = path.read_bytes()
    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeDecodeError) as error:
            raise InputError(f"--encoding {encoding} does not fit: {error}") from None
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=list(candidates), preemptive_behaviour=False, threshold=math.inf
    )
    match = min(matches, key=_implausibility, default=None)
    if match is None:
        raise InputError("it is not text in a usual encoding; name its encoding with --encoding")
    if not match.encoding.startswith("utf"):
        notices.print(f"Read {path.name} as {match.encoding}; --encoding names another")
    return str(match).removeprefix("\ufeff")


def _implausibility(match: charset_normalizer.CharsetMatch) -> tuple[bool, float, int]:
    """The library's own order is for prose: it takes a UTF-8 table with °C in it for Korean."""
    start = match.raw[:1000]
    is_utf8 = match.encoding == "utf_8" and 10 * start.count(0) <= len(start)  # UTF-16 has zeros
    names = match.could_be_from_charset
    rank = min((ENCODINGS.index(name) for name in names if name in ENCODINGS), default=0)
    return not is_utf8, round(match.chaos, 1), rank
