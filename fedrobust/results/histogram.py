"""The histogram of users' values of a metric, for the report and for notebooks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import NDArray

from fedrobust._util.plots import colour, corner_note, labelled, name_panel, panel_grid
from fedrobust.metrics.summary import defined_statistics
from fedrobust.results.measures import ERROR, Measure, defined_mean
from fedrobust.results.units import HUGE, UNDEFINED
from fedrobust.settings import FEW_USERS

MAX_STRATEGIES_DRAWN = 36
# Shares of the axis: on the right for a panel's note, and on the left for a line at its end.
NOTE_ROOM, MARGIN = 0.15, 0.02


def histogram(
    dataset: str, values: Mapping[str, Sequence[NDArray[np.float64]]], measure: Measure
) -> Figure:
    """`values` goes by strategy, seed and test user."""
    unit = measure.unit
    pooled = {name: unit.scale * np.concatenate(seeds) for name, seeds in values.items()}
    users, seeds = len(next(iter(values.values()))[0]), max(map(len, values.values()))
    marks = ("worst",) if users < FEW_USERS else ("p10", "p90")
    columns = 1 if len(values) <= 6 else 2
    figure, panels = panel_grid(len(values), columns, 1.1)
    bins = int(np.clip(2 * math.sqrt(max(map(len, pooled.values()))), 10, 60))
    edges = _lay_out(panels[0], np.concatenate(list(pooled.values())), bins, measure)
    heights = []
    for index, (panel, name) in enumerate(zip(panels, values, strict=True)):
        counts, _ = np.histogram(pooled[name][np.abs(pooled[name]) < HUGE], edges)
        panel.stairs(counts, edges, fill=True, color=colour(index), alpha=0.75)
        if np.count_nonzero(counts) > 1:
            heights.append(counts.max())
        runs = [defined_statistics(run, measure.higher_is_better) for run in values[name]]
        shown = {key: defined_mean(run[key] for run in runs) for key in ("mean", *marks)}
        for place in (unit.scale * shown[key] for key in marks if abs(shown[key]) < HUGE):
            panel.axvline(place, color="0.15", linestyle="--", linewidth=1.1)
        lines = [f"{key} {unit(value)}" for key, value in shown.items() if not math.isnan(value)]
        left_out = {UNDEFINED: np.isnan(pooled[name]), "too large": np.abs(pooled[name]) >= HUGE}
        lines += [
            f"{it.sum():,} of {len(it):,} {word}" for word, it in left_out.items() if it.any()
        ]
        name_panel(panel, name, index, 84 // columns)
        corner_note(panel, "\n".join(lines))
        panel.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    if heights and measure.name != ERROR:  # a constant's one bar would flatten all others
        panels[0].set_ylim(0, 1.05 * max(heights))
    title = f"{dataset}: {users:,} test users"
    figure.suptitle(f"{title}, {seeds} seeds" if seeds > 1 else title)
    dashed = "the worst site" if users < FEW_USERS else "10th and 90th percentiles"
    return labelled(figure, f"a user's test {unit.name}; dashed: {dashed}", "users")


def is_wide(values: NDArray[np.float64]) -> bool:
    """Whether these are better seen on a logarithmic axis."""
    return bool(values.max() > 30 * values.min() > 0)


def use_log_axis(panel: Axes) -> None:
    panel.set_xscale("log")
    panel.xaxis.set_major_formatter(LogFormatter())
    panel.xaxis.set_minor_formatter("")


def _lay_out(
    panel: Axes, values: NDArray[np.float64], bins: int, measure: Measure
) -> NDArray[np.float64]:
    """Set the axis that all panels share, with room for their notes, and return the bins' edges."""
    finite, is_share = values[np.abs(values) < HUGE], measure.unit.scale == 100
    if not len(finite):
        finite = np.array([0, measure.unit.scale])
    low, high = 0.0 if measure.name == ERROR else finite.min(), finite.max()
    if not (is_share or measure.name == ERROR) and is_wide(finite):
        use_log_axis(panel)
        panel.set_xlim(low / (high / low) ** MARGIN, high * (high / low) ** NOTE_ROOM)
        return np.geomspace(low, high, bins + 1)
    if math.isclose(low, high):
        low, high = (low / 2, high) if low > 0 else (low, high / 2 + 1)
    margin = 0 if measure.name == ERROR else MARGIN
    panel.set_xlim(low - margin * (high - low), high + NOTE_ROOM * (high - low))
    if is_share and measure.name != ERROR and high <= 100:
        panel.set_xticks(
            [it for it in panel.get_xticks() if low <= it <= min(panel.get_xlim()[1], 100)]
        )
    return np.linspace(low, high, bins + 1)
