"""Folders of pictures by class, perhaps within folders of users and of splits."""

import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedrobust._util.errors import reading
from fedrobust._util.terminal import notices
from fedrobust.data.cache import converted
from fedrobust.data.columns import SPLIT_WORDS, TRAIN
from fedrobust.data.federation import Federation
from fedrobust.data.file_splits import named_split
from fedrobust.data.labels import CLASSIFICATION, MAX_CLASSES
from fedrobust.data.tables.names import listed
from fedrobust.errors import InputError

SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".pgm", ".ppm"
)  # fmt: skip
LAYOUTS = "CLASS/ or USER/CLASS/, perhaps under train/, val/ and test/"
# Splits, users and classes, and the folders that an archive wraps them in.
MAX_DEPTH = 5
_STRAY = re.compile(r"\.|(__MACOSX|@eaDir|Thumbs\.db|desktop\.ini|Icon\r)$", re.IGNORECASE)
_ABOUT = re.compile(r"readme|licen[cs]e", re.IGNORECASE)


class Folder(NamedTuple):
    """A folder's files. `levels` are the names that lead to it."""

    levels: tuple[str, ...]
    pictures: list[Path]
    others: list[Path]


def holds_pictures(root: Path, in_folders: int) -> bool:
    found = (folder for folder in _walk(root) if folder.pictures)
    return len(list(islice(found, in_folders))) == in_folders


def read_image_folder(
    root: Path, name: str, image_size: int | None = None
) -> tuple[Federation, bool]:
    """Return the examples, and whether folders name their users. If not, there is one."""
    with reading(root):
        folders = _class_folders(root)
        users, splits = _users_and_splits([folder.levels[:-1] for folder in folders])
        classes = _class_numbers([folder.levels[-1] for folder in folders])
    # Each image goes straight to its place, so that the set is never held twice.
    order = np.argsort(users, kind="stable") if users else np.arange(len(folders))
    paths = [path for at in order for path in folders[at].pictures]
    rows = np.repeat(order, [len(folders[at].pictures) for at in order])

    def convert() -> Federation:
        from fedrobust.data.decoding import decode_files

        return Federation.from_arrays(
            decode_files(paths, image_size),
            np.array(classes)[rows],
            np.array(users)[rows] if users else np.zeros(len(rows), int),
            name,
            task=CLASSIFICATION,
            split=np.array(splits)[rows] if splits else None,
        )

    return converted(paths, name, {"image_size": image_size}, convert, root), bool(users)


def _walk(path: Path, levels: tuple[str, ...] = ()) -> Iterator[Folder]:
    with reading(path), os.scandir(path) as scan:
        entries = sorted((it.name, it.is_dir()) for it in scan if not _STRAY.match(it.name))
    files = [name for name, is_folder in entries if not is_folder]
    pictures = [path / name for name in files if name.lower().endswith(SUFFIXES)]
    others = [name for name in files if not name.lower().endswith(SUFFIXES)]
    yield Folder(levels, pictures, [path / name for name in others if not _ABOUT.match(name)])
    for name, is_folder in entries:
        if is_folder and len(levels) < MAX_DEPTH:
            # macOS stores accents apart from their letters.
            yield from _walk(path / name, (*levels, unicodedata.normalize("NFC", name)))


def _class_folders(root: Path) -> list[Folder]:
    """Pictures at the top, such as a preview, have no class. Nor do other files."""
    top, *below = _walk(root)
    folders = [folder for folder in below if folder.pictures]
    names = {_class_of(folder.levels[-1]) for folder in folders}
    if len(names) < 2 or names <= set(SPLIT_WORDS):
        raise InputError(f"its images need a folder for each of two classes or more: {LAYOUTS}")
    depth = len(folders[0].levels)
    for folder in folders:
        if len(folder.levels) != depth:
            raise InputError(
                f"{folders[0].pictures[0]} and {folder.pictures[0]} lie at different depths; "
                f"put every image in {LAYOUTS}"
            )
    others = [path for folder in below if len(folder.levels) >= depth for path in folder.others]
    for paths, why in ((top.pictures, "in no class folder"), (others, "not images by their names")):
        if paths:
            message = f"Left out {len(paths):,} files that are {why}, such as {paths[0]}"
            notices.print(message, style="yellow")
    return folders


def _users_and_splits(above: list[tuple[str, ...]]) -> tuple[list[str], list[str]]:
    """Return the user and the split of each class folder, from the levels above it."""
    users: list[str] = []
    splits: list[str] = []
    for level in zip(*above, strict=True):
        if len(set(level)) == 1:
            continue
        meanings = {name: named_split(name) or "" for name in sorted(set(level))}
        has_train = any(SPLIT_WORDS.get(name.lower()) == TRAIN for name in meanings)
        if not splits and (has_train or all(meanings.values())):
            if "" in meanings.values() or len(set(meanings.values())) < len(meanings):
                raise InputError(
                    f"its folders {listed(list(meanings))} are not one for each split; "
                    f"put every image in {LAYOUTS}"
                )
            splits = [meanings[name] for name in level]
        elif users:
            raise InputError(f"it has too many levels of folders; put every image in {LAYOUTS}")
        else:
            users = list(level)
    return users, splits if TRAIN in splits else []


def _class_numbers(names: list[str]) -> list[int]:
    """Number the classes in the order of their names, unless these are numbers themselves."""
    if all(name.isdecimal() and int(name) < MAX_CLASSES for name in names):
        return [int(name) for name in names]
    spellings = {_class_of(name): name for name in sorted(names)}
    numbers = {name: number for number, name in enumerate(sorted(spellings.values()))}
    notices.print("Classes:", listed([f"{number} {name}" for name, number in numbers.items()]))
    return [numbers[spellings[_class_of(name)]] for name in names]


def _class_of(name: str) -> str:
    """As in a table, Cat is cat, but in short names, such as a and A, case is the meaning."""
    return name.casefold() if len(name) > 2 else name
