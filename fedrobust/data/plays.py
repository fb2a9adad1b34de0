"""Speeches headed by their role, as in tinyshakespeare. Each role is a user."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.errors import reading
from fedrobust._util.terminal import notices
from fedrobust.data.federation import Federation
from fedrobust.data.labels import PADDING, SEQUENCE
from fedrobust.data.text import encode
from fedrobust.errors import InputError

WINDOW = 80
MIN_CHARACTERS = 1500
MIN_SPEECHES = 3
BYTES_SAMPLED = 1 << 14
_HEADING = re.compile(r"[^\W\d_][^:\t]{0,60}:")


def is_play(path: Path) -> bool:
    """Whether most of a text file's first paragraphs have a heading."""
    if path.suffix.lower() != ".txt":
        return False
    with reading(path), path.open("rb") as file:
        # Headings are nearly all ASCII, so this finds them in any encoding.
        start = file.read(BYTES_SAMPLED).replace(b"\0", b"").decode("ascii", "ignore")
    paragraphs = _paragraphs(start)
    headed = sum(bool(_HEADING.fullmatch(lines[0])) for lines in paragraphs)
    return headed >= MIN_SPEECHES and 2 * headed > len(paragraphs)


def read_plays(
    paths: Sequence[Path], name: str, encoding: str | None = None, *, every_role: bool = False
) -> Federation:
    """Cut each role's text into windows, whose targets are the characters that come next."""
    least = 2 if every_role else MIN_CHARACTERS
    spoken = _texts_by_role(paths, encoding)
    texts = {role: text for role, text in spoken.items() if len(text) >= least}
    if not texts:
        raise InputError(
            f"no role in {paths[0]} has {least:,} characters; --min-examples keeps smaller ones"
        )
    if len(texts) < len(spoken) and not every_role:
        notices.print(
            f"Left out {len(spoken) - len(texts):,} of {len(spoken):,} roles, with under "
            f"{least:,} characters; --min-examples sets another bound"
        )
    tokens = [encode(text) for text in texts.values()]
    inputs = [_windows(theirs[:-1], 0) for theirs in tokens]
    targets = [_windows(theirs[1:], PADDING) for theirs in tokens]
    roles = np.repeat(list(texts), [len(rows) for rows in inputs])
    return Federation.from_arrays(
        np.concatenate(inputs), np.concatenate(targets), roles, name, task=SEQUENCE
    )


def _texts_by_role(paths: Sequence[Path], encoding: str | None) -> dict[str, str]:
    from fedrobust.data.tables.text import WESTERN, read_text

    spoken: dict[str, list[str]] = {}
    unheaded = 0
    for path in paths:
        with reading(path):
            paragraphs = _paragraphs(read_text(path, encoding, WESTERN))
        for heading, *lines in paragraphs:
            if _HEADING.fullmatch(heading):
                spoken.setdefault(heading.removesuffix(":").rstrip(), []).extend(lines)
            else:
                unheaded += 1
    if unheaded:
        notices.print(f"Left out {unheaded:,} paragraphs that no role heads", style="yellow")
    return {role: "".join(f"{line}\n" for line in lines) for role, lines in spoken.items()}


def _paragraphs(text: str) -> list[list[str]]:
    trimmed = "\n".join(line.strip() for line in text.splitlines()).strip()
    return [paragraph.split("\n") for paragraph in re.split(r"\n\n+", trimmed)]


def _windows(tokens: NDArray[np.int16], filler: int) -> NDArray[np.int16]:
    return np.pad(tokens, (0, -len(tokens) % WINDOW), constant_values=filler).reshape(-1, WINDOW)
