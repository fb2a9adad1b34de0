"""Users' own classes and functions, named as `path/to/file.py:name`."""

import re
import runpy
import sys
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError, blaming

IN_FILE = re.compile(r"(?P<file>.+?\.py):(?P<name>\w+):?(?P<arguments>.*)")


def load_definition(reference: str) -> Any:
    """Run the file, and return the class or function of that name."""
    match = IN_FILE.fullmatch(reference)
    if not match:
        raise InputError(f"expected path/to/file.py:name; got {reference!r}")
    path, name = Path(match["file"]).expanduser(), match["name"]
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    package, root = _package_of(path.resolve())
    for folder in (path.resolve().parent, root):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # like a script, it may import its neighbours
    with blaming(str(path)):
        # The name tells the file's relative imports which package it is in.
        run_name = f"{package}.<run_path>" if package else None
        definition = runpy.run_path(str(path), run_name=run_name).get(name)
    if not callable(definition):
        raise InputError(f"{path} has no class or function named {name}")
    return definition


def _package_of(file: Path) -> tuple[str, Path]:
    """Return the dotted name of the file's package, if any, and the folder that holds that."""
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    if root == file.parent and re.search(rb"^\s*from\s+\.", file.read_bytes(), re.MULTILINE):
        root = root.parent  # a package needs no __init__.py
    return ".".join(file.parent.relative_to(root).parts), root


def load_loss(reference: str) -> Any:
    """Return a loss from a file, or by the name of its class in `torch.nn`."""
    from torch import nn

    if ".py" in reference:
        loss = load_definition(reference)
    elif reference.endswith("Loss") and hasattr(nn, reference):
        loss = getattr(nn, reference)
    else:
        raise InputError(f"loss must be FILE.py:NAME or a name such as L1Loss; got {reference!r}")
    with blaming(reference):
        return loss() if isinstance(loss, type) else loss
