"""The repository's own files, and data sets kept beside it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def manual_page(name):
    """Return the text of the page with this file name, wherever it is under docs/."""
    (path,) = ROOT.glob(f"docs/**/{name}")
    return path.read_text(encoding="utf-8")


def python_examples(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def local_copy(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs a local copy of {name}")
    return path
