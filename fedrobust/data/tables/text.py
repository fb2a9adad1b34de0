"""Turns a file's bytes into text, if there is room for it."""

import gzip
from pathlib import Path

import chardet

from fedrobust._util.memory import usable_memory
from fedrobust._util.terminal import notices
from fedrobust.errors import InputError

MEMORY_PER_BYTE_OF_TEXT = 8
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
WESTERN = "cp1252"


def require_room(size: int) -> None:
    if size > _max_text_bytes():
        raise InputError(
            f"its text is over the limit of {_max_text_bytes() / 1e9:,.1f} GB, "
            "an eighth of this machine's memory; use parquet"
        )


def _max_text_bytes() -> int:
    return usable_memory() // MEMORY_PER_BYTE_OF_TEXT


def read_text(path: Path, encoding: str | None, code_page: str) -> str:
    """Without an `encoding`, the file is in Unicode or in this Windows code page."""
    require_room(path.stat().st_size)
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            content = file.read(_max_text_bytes() + 1)
        require_room(len(content))
    else:
        content = path.read_bytes()
    name = encoding or _detected(content, code_page)
    try:
        text = content.decode(name)
    except (LookupError, UnicodeDecodeError) as error:
        raise InputError(f"it is not {name} text; name its --encoding ({error})") from None
    if not encoding and name.lower() not in UNICODE and not content.isascii():
        notices.print(f"Read {path.name} as {name}; --encoding names another")
    return text.removeprefix("\ufeff")


def _detected(content: bytes, code_page: str) -> str:
    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        include_encodings=[*UNICODE, code_page],
        no_match_encoding=code_page,
    )
    return found["encoding"] or "utf-8"  # it names none for text with control characters
