"""The look that all figures share."""

import io
import math
import textwrap
import warnings
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "svg.hashsalt": "fedrobust",
}
COLOURS = (
    "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b",
    "#e377c2", "#7f7f7f", "#a6a600", "#17becf", "#000000", "#393b79",
)  # fmt: skip
WIDTH, DPI = 9, 140


def panel_grid(
    count: int, columns: int, height: float, share: bool = True
) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, 0.9 + height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=share, sharey=share, squeeze=False).flat)
    for above, spare in zip(panels[count - columns :], panels[count:], strict=False):
        spare.remove()
        above.tick_params(labelbottom=True)
    return figure, panels[:count]


def labelled(figure: Figure, xlabel: str, ylabel: str) -> Figure:
    figure.supxlabel(xlabel, fontsize=9)
    figure.supylabel(ylabel, fontsize=9)
    return figure


def name_panel(panel: Axes, name: str, index: int, width: int) -> None:
    title = textwrap.fill(shortened(name, 2 * width), width)
    panel.set_title(title, loc="left", fontweight="bold", color=colour(index))


def corner_note(panel: Axes, text: str) -> None:
    plate = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
    panel.annotate(text, (1, 1), xycoords="axes fraction", ha="right", va="top", bbox=plate)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-width // 2 :]}"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def rendered(figure: Figure, kind: str) -> bytes:
    metadata = {"Title": figure.get_suptitle()} | ({"Date": None} if kind == "svg" else {})
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have those ids in full
        _lay_out_once(figure)
        figure.savefig(file, format=kind, dpi=DPI, metadata=metadata)
    return file.getvalue()


@rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False})
def _lay_out_once(figure: Figure) -> None:
    """While a figure has a layout engine, each `savefig` lays it out again and draws it twice."""
    engine = figure.get_layout_engine()
    if engine:
        figure.set_dpi(DPI)
        engine.execute(figure)
        figure.set_layout_engine(None)  # which means the default, here none
