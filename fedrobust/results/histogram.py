"""The histogram of per-user test errors."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedrobust.results.result import Result, by_strategy


@matplotlib.rc_context(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
)
def draw_histogram(results: list[Result], path: Path) -> None:
    """Draw one panel a strategy on shared axes, so that their tails line up. Seeds are pooled."""
    groups = by_strategy(results)
    errors = {
        name: 100 * np.concatenate([run.test_errors for run in runs])
        for name, runs in groups.items()
    }
    count = max(map(len, errors.values()))
    largest = max(1.0, *(values.max() for values in errors.values()))
    edges = np.linspace(0, largest, int(np.clip(2 * np.sqrt(count), 10, 60)) + 1)

    figure = Figure(figsize=(8, 1.2 + 1.05 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, sharey=True, squeeze=False)[:, 0]
    for index, (panel, (name, runs)) in enumerate(zip(panels, groups.items(), strict=True)):
        mean, p10, p90 = (
            100 * float(np.mean([run.summary[key] for run in runs]))
            for key in ("mean_error", "p10_error", "p90_error")
        )
        panel.hist(errors[name], edges.tolist(), color=f"C{index}", alpha=0.75)
        for percentile in (p10, p90):
            panel.axvline(percentile, color="0.15", linestyle="--", linewidth=1.1)
        panel.set_title(name, loc="left", fontsize=10, fontweight="bold", color=f"C{index}")
        panel.set_title(
            f"mean {mean:.1f}    p10 {p10:.1f}    p90 {p90:.1f}", loc="right", fontsize=10
        )
        panel.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    panels[-1].set_xlim(0, largest)
    panels[-1].set_xlabel("test error of a user (%); dashed: 10th and 90th percentiles")
    figure.supylabel("users", fontsize=10)
    seeds = len({result.summary["seed"] for result in results})
    figure.suptitle(
        f"{results[0].summary['dataset']}: {len(results[0].test_errors):,} unseen users"
        + (f", {seeds} seeds" if seeds > 1 else "")
    )
    figure.savefig(path, dpi=130, metadata={"Title": figure.get_suptitle()})
