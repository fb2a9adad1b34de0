"""The data of a command that names none."""

from typing import Any

from rich.panel import Panel
from rich.text import Text

from fedrobust._util.terminal import notices
from fedrobust.data import named
from fedrobust.data.download import UnreachableError
from fedrobust.data.federation import Federation
from fedrobust.data.sources import load


def femnist_or_stand_in(reading: dict[str, Any]) -> Federation:
    """Use glyphs if FEMNIST is out of reach, unless a mirror shows that it is wanted."""
    if named.mirror("femnist"):
        return load("femnist", **reading)
    try:
        named.load_femnist(patient=False)  # fills the cache
    except UnreachableError as error:
        message = (
            f"FEMNIST is not available: {error}.\n"
            "Running on generated-glyphs instead. These are NOT real writers.\n"
            "For real ones, run again when online, or pass --data with a local copy."
        )
        notices.print(
            Panel(Text(message), title="Generated data", style="bold yellow"), soft_wrap=False
        )
        return load("glyphs", **reading)
    return load("femnist", **reading)
