"""Users' own classes and functions, named as `path/to/file.py:name`."""

import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedrobust._util.errors import wrap_user_errors
from fedrobust.errors import InputError

_neighbours: dict[str, tuple[Path, bytes]] = {}


def load_definition(file: str, name: str) -> Any:
    """Run the file, and return the class or function of that name."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    package, root = _package_of(path.resolve())
    for folder in (path.resolve().parent, root):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # like a script, it may import its neighbours
    with wrap_user_errors(str(path)), _fresh_neighbours(root):
        # The name tells the file's relative imports which package it is in.
        run_name = f"{package}.<run_path>" if package else None
        definition = runpy.run_path(str(path), run_name=run_name).get(name)
    if not callable(definition):
        raise InputError(f"{path} has no class or function named {name}")
    return definition


@contextmanager
def _fresh_neighbours(root: Path) -> Iterator[None]:
    """Have what such files import from their folders imported anew, once any of it is edited."""
    if any(_content(file) != content for file, content in _neighbours.values()):
        for name in _neighbours:
            sys.modules.pop(name, None)
        _neighbours.clear()
    known = set(sys.modules)
    yield
    for name in set(sys.modules) - known:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        is_installed = "site-packages" in file.parts or name.partition(".")[0] == "fedrobust"
        if file.suffix == ".py" and file.is_relative_to(root) and not is_installed:
            _neighbours[name] = file, _content(file)


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _package_of(file: Path) -> tuple[str, Path]:
    """Return the dotted name of the file's package, if any, and the folder that holds that."""
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    if root == file.parent and re.search(rb"^\s*from\s+\.", file.read_bytes(), re.MULTILINE):
        root = root.parent  # a package needs no __init__.py
    return ".".join(file.parent.relative_to(root).parts), root
