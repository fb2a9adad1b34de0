"""The report's figures. Each returns None if the study has nothing for it to show."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import NDArray

from fedrobust._util.plots import colour, corner_note, labelled, name_panel, panel_grid, shortened
from fedrobust.metrics.summary import HEADINGS
from fedrobust.report.study import Study
from fedrobust.report.tables import worst_users
from fedrobust.results.histogram import histogram

MARKERS = "osD^v"
MAX_DOTS = 2000
MAX_BINS = 8


def histograms(study: Study) -> Figure:
    """Each user's test error. Seeds are pooled."""
    errors = {name: [run.errors for run in runs.values()] for name, runs in study.runs.items()}
    return histogram(study.facts["dataset"], errors, study.unit)


def quantiles(study: Study) -> Figure:
    """Test error from the best-served user to the worst, and how far that is from the baseline."""
    levels = np.arange(1, 100)
    curves = {
        name: np.mean([np.percentile(run.errors, levels) for run in runs.values()], axis=0)
        for name, runs in study.runs.items()
    }
    figure, (absolute, relative) = _side_by_side(study)
    for index, (name, curve) in enumerate(curves.items()):
        absolute.plot(levels, study.unit.scale * curve, label=name, **_line(index))
        relative.plot(levels, study.unit.scale * (curve - curves[study.baseline]), **_line(index))
    absolute.set(xlabel="percentile of test users", ylabel=study.unit.name)
    relative.set(xlabel="percentile of test users", ylabel=f"less {shortened(study.baseline, 30)}")
    return _with_legend(figure)


def rounds(study: Study) -> Figure | None:
    """Held-out error during training: of at most 100 users, unless --evaluate-every was given."""
    figure, panels = _side_by_side(study)
    for index, (name, runs) in enumerate(study.runs.items()):
        for panel, key in zip(panels, ("mean", "p90"), strict=True):
            by_round = defaultdict(list)
            for run in runs.values():
                for split in ("validation", "test"):
                    column = run.history.get(f"{split}_{key}_error", np.empty(0))
                    for row in np.flatnonzero(np.isfinite(column)):
                        by_round[row + 1].append(study.unit.scale * column[row])
                        panel.set(xlabel="round", ylabel=f"{key} {split} {study.unit.name}")
            if points := sorted((number, np.mean(values)) for number, values in by_round.items()):
                dots: Any = {"marker": "."} if len(points) < 30 else {}
                label = name if key == "mean" else ""
                panel.plot(*zip(*points, strict=True), label=label, **_line(index), **dots)
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _with_legend(figure) if panels[0].lines else None


def tradeoff(study: Study) -> Figure:
    """Lower left is better. Lines join one rule's values of a parameter."""
    figure, panels = _side_by_side(study)
    for panel, key in zip(panels, ("p90_error", "worst_decile_error"), strict=True):
        families = defaultdict(list)
        for index, name in enumerate(study.runs):
            x = study.unit.scale * study.values(name, "mean_error")
            y = study.unit.scale * study.values(name, key)
            spread = {"xerr": x.std(ddof=1), "yerr": y.std(ddof=1)} if len(x) > 1 else {}
            style: Any = {"color": colour(index), "elinewidth": 0.8, **spread}
            marker = MARKERS[index % len(MARKERS)]
            label = name if key == "p90_error" else ""
            panel.errorbar(x.mean(), y.mean(), fmt=marker, label=label, **style)
            if last := re.fullmatch(r"(.*=)(-?\d*\.?\d+(e-?\d+)?)", name):
                families[last[1]].append((float(last[2]), x.mean(), y.mean()))
        for points in families.values():
            panel.plot(*np.array(sorted(points)).T[1:], color="0.6", linewidth=0.8, zorder=0)
        panel.set(xlabel=f"mean {study.unit.name}", ylabel=f"{HEADINGS[key]} {study.unit.name}")
    return _with_legend(figure)


def gains(study: Study) -> Figure | None:
    """A dot is a test user, who gains if it is below the line."""
    names = [name for name in study.runs if name != study.baseline and study.pairs(name)]
    if not names:
        return None
    figure, panels = panel_grid(len(names), min(len(names), 3), 2.3)
    for panel, name in zip(panels, names, strict=True):
        errors = np.hstack([[base.errors, ours.errors] for base, ours in study.pairs(name)])
        before, after = study.unit.scale * errors
        index = list(study.runs).index(name)
        _dots(panel, before, after - before, index)
        panel.axhline(0, color="0.15", linewidth=0.8)
        name_panel(panel, name, index, 84 // min(len(names), 3))
        shares = f"{(after < before).mean():.0%} gain\n{(after > before).mean():.0%} lose"
        corner_note(panel, shares)
    return labelled(figure, f"{study.unit.name} under {shortened(study.baseline, 40)}", "change")


def sizes(study: Study) -> Figure:
    """Test error by a user's number of examples, in groups of about as many users each."""
    figure, panels = _side_by_side(study)
    for index, name in enumerate(study.runs):
        size, error = study.pooled(name, "sizes"), study.unit.scale * study.pooled(name, "errors")
        groups = _groups(size)
        middles = [np.median(size[group]) for group in groups]
        means = [error[group].mean() for group in groups]
        tails = [np.percentile(error[group], 90) for group in groups]
        panels[0].plot(middles, means, ".", label=name, **_line(index))
        panels[1].plot(middles, tails, ".", **_line(index))
    for panel, key in zip(panels, ("mean", "p90"), strict=True):
        panel.set(xlabel="examples of a test user", ylabel=f"{key} {study.unit.name}")
        _log_if_wide(panel, study.first.sizes)
    return _with_legend(figure)


def weights(study: Study) -> Figure | None:
    """A dot is a training user's weight per round drawn, in the first seed; 1 is average."""
    names = [name for name, runs in study.runs.items() if all(it.weights for it in runs.values())]
    if not names:
        return None
    figure, panels = panel_grid(len(names), min(len(names), 3), 2.3)
    for panel, name in zip(panels, names, strict=True):
        tally, index = next(iter(study.runs[name].values())).weights, list(study.runs).index(name)
        seen = tally["rounds"] > 0
        size, drawn, weight = tally["examples"][seen], tally["rounds"][seen], tally["weight"][seen]
        weight = weight / drawn * drawn.sum() / weight.sum()
        _dots(panel, size, weight, index)
        _log_if_wide(panel, size)
        name_panel(panel, name, index, 84 // min(len(names), 3))
        top = np.sort(weight)[-math.ceil(len(weight) / 10) :].sum() / weight.sum()
        corner_note(panel, f"top tenth: {top:.0%}")
    return labelled(figure, "examples of a training user", "relative weight")


def images(study: Study) -> Figure | None:
    """Some examples of each of the worst-served users."""
    worst = study.first.users[worst_users(study)].tolist()
    users = [user for user in worst if user in study.images]
    if not users:
        return None
    figure, panels = panel_grid(len(users), 1, 0.55, share=False)
    longest = max(len(study.images[user]) for user in users)
    for panel, user in zip(panels, users, strict=True):
        strip = np.concatenate(list(study.images[user]), axis=2).transpose(1, 2, 0)
        panel.imshow(strip, cmap="gray", vmin=0, vmax=255)
        panel.set(xticks=[], yticks=[], frame_on=False)
        panel.set_xlim(-0.5, longest * study.images[user].shape[-1])
        panel.set_ylabel(shortened(user, 24), rotation=0, ha="right", va="center")
    return figure


FIGURES: dict[str, tuple[str, Callable[[Study], Figure | None]]] = {
    "histograms": ("Every user's error", histograms),
    "quantiles": ("Error by quantile", quantiles),
    "tradeoff": ("The mean against the tail", tradeoff),
    "gains": ("Who gains and who loses", gains),
    "rounds": ("Error by round", rounds),
    "sizes": ("Error against user size", sizes),
    "weights": ("Where the weight went", weights),
    "images": ("The worst-served users' images", images),
}


def _side_by_side(study: Study) -> tuple[Figure, list[Axes]]:
    return panel_grid(2, 2, 2.6 + 0.1 * len(study.runs), share=False)


def _with_legend(figure: Figure) -> Figure:
    handles, names = figure.axes[0].get_legend_handles_labels()
    labels = [shortened(name, 70) for name in names]
    columns = 3 if max(map(len, labels), default=0) < 40 else 2
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _dots(panel: Axes, x: NDArray[Any], y: NDArray[Any], index: int) -> None:
    shown = np.random.default_rng(0).permutation(len(x))[:MAX_DOTS]
    few = len(x) < 100
    style: Any = {"alpha": 0.9, "markersize": 7} if few else {"alpha": 0.3, "markersize": 4}
    style["color"] = colour(index)
    panel.plot(x[shown], y[shown], ".", markeredgewidth=0, rasterized=not few, **style)


def _groups(values: NDArray[Any]) -> list[NDArray[np.bool_]]:
    edges = np.quantile(values, np.arange(1, MAX_BINS) / MAX_BINS)
    numbers = np.searchsorted(edges, values)
    return [numbers == number for number in np.unique(numbers)]


def _log_if_wide(panel: Axes, values: NDArray[Any]) -> None:
    if values.max() > 30 * values.min():
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter(LogFormatter())
        panel.xaxis.set_minor_formatter("")


def _line(index: int) -> dict[str, Any]:
    linestyle = ("-", "--", ":")[index // 6 % 3]
    return {"color": colour(index), "linestyle": linestyle, "linewidth": 1.3}
