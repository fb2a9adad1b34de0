"""The histogram of users' errors, for the report and for notebooks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedrobust._util.plots import colour, corner_note, labelled, name_panel, panel_grid
from fedrobust.results.units import Unit
from fedrobust.settings import FEW_USERS

MAX_STRATEGIES_DRAWN = 36


def histogram(
    dataset: str, errors: Mapping[str, Sequence[NDArray[np.float64]]], unit: Unit
) -> Figure:
    """`errors` goes by strategy, seed and test user."""
    pooled = {name: unit.scale * np.concatenate(seeds) for name, seeds in errors.items()}
    users, seeds = len(next(iter(errors.values()))[0]), max(map(len, errors.values()))
    largest = max(values.max() for values in pooled.values()) or 1.0
    bins = int(np.clip(2 * math.sqrt(max(map(len, pooled.values()))), 10, 60))
    percentiles = {"worst": 100} if users < FEW_USERS else {"p10": 10, "p90": 90}
    columns = 1 if len(errors) <= 6 else 2
    figure, panels = panel_grid(len(errors), columns, 1.1)
    for index, (panel, name) in enumerate(zip(panels, errors, strict=True)):
        counts, edges = np.histogram(pooled[name], bins, (0, largest))
        panel.stairs(counts, edges, fill=True, color=colour(index), alpha=0.75)
        values = {"mean": float(np.mean([run.mean() for run in errors[name]]))}
        for label, rank in percentiles.items():
            values[label] = float(np.mean([np.percentile(run, rank) for run in errors[name]]))
            panel.axvline(unit.scale * values[label], color="0.15", linestyle="--", linewidth=1.1)
        name_panel(panel, name, index, 84 // columns)
        numbers = "\n".join(f"{label} {unit(value)}" for label, value in values.items())
        corner_note(panel, numbers)
        panel.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    panels[0].set_xlim(0, 1.15 * largest)
    title = f"{dataset}: {users:,} test users"
    figure.suptitle(f"{title}, {seeds} seeds" if seeds > 1 else title)
    dashed = "the worst site" if users < FEW_USERS else "10th and 90th percentiles"
    return labelled(figure, f"a user's test {unit.name}; dashed: {dashed}", "users")
