"""Turns a name or a path into a federation."""

from os import PathLike
from pathlib import Path

from fedrobust.data.federation import Federation
from fedrobust.data.readers import read_file
from fedrobust.errors import InputError


def load(source: str | PathLike[str]) -> Federation:
    """Load `"femnist"` (downloaded once), `"glyphs"` (generated), or an npz or parquet file."""
    name = source.lower() if isinstance(source, str) else None
    if name == "femnist":
        from fedrobust.data.femnist import load_femnist

        return load_femnist()
    if name in ("glyphs", "generated-glyphs"):
        from fedrobust.data.glyphs import generate_glyphs

        return generate_glyphs()
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"no such file: {source} (the named data sets are femnist and glyphs)")
    return read_file(path)
