"""The split that the names of a data set's files or folders give."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedrobust.data.columns import SPLIT_WORDS, TRAIN
from fedrobust.errors import InputError


def splits_of_files(paths: Sequence[Path]) -> list[str] | None:
    """Return each file's split, or None unless some are for training and some are held out."""
    by_folder = len({path.parent for path in paths}) > 1
    splits = [named_split(path.parent.name if by_folder else path.stem) for path in paths]
    known = [split for split in splits if split]
    if TRAIN not in known or set(known) == {TRAIN}:
        return None
    if None in splits:
        raise InputError(
            f"{paths[splits.index(None)]} is beside the files of a split, but its name has none of "
            "train, validation and test; rename it, or move it away"
        )
    return known


def named_split(name: str) -> str | None:
    words = [word for word in re.split(r"[^a-z0-9]", name.lower()) if word in SPLIT_WORDS]
    return SPLIT_WORDS[words[-1]] if words else None
