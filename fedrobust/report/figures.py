"""The report's figures. Each returns None if the study has nothing for it to show."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedrobust._util.plots import colour, corner_note, labelled, name_panel, panel_grid, shortened
from fedrobust.metrics.summary import defined_statistics, percentiles
from fedrobust.report.study import Study
from fedrobust.report.tables import worst_users
from fedrobust.results.histogram import histogram, is_wide, use_log_axis
from fedrobust.results.measures import ERROR, Measure
from fedrobust.results.notes import undefined_note
from fedrobust.results.rows import HEADINGS
from fedrobust.results.units import HUGE

MARKERS = "osD^v"
MAX_DOTS = 2000
MAX_BINS = 8


def histograms(study: Study) -> Figure:
    values = {name: list(map(study.scores, runs.values())) for name, runs in study.runs.items()}
    return histogram(study.facts["dataset"], values, study.leading)


@np.errstate(invalid="ignore")
def quantiles(study: Study) -> Figure | None:
    levels, curves = np.arange(1, 100), {}
    for name, runs in study.runs.items():
        defined = [it[~np.isnan(it)] for it in map(study.scores, runs.values())]
        if by_seed := [percentiles(it, levels) for it in defined if len(it)]:
            curves[name] = np.mean(by_seed, axis=0)
    if not curves:
        return None
    figure, (absolute, relative) = _side_by_side(study)
    for name, curve in curves.items():
        style, gaps = (
            _line(list(study.runs).index(name)),
            curve - curves.get(study.baseline, np.nan),
        )
        absolute.plot(levels, study.unit.scale * curve, label=name, **style)
        relative.plot(levels, study.unit.scale * gaps, **style)
    absolute.set(xlabel="percentile of test users", ylabel=study.unit.name)
    relative.set(xlabel="percentile of test users", ylabel=f"less {shortened(study.baseline, 30)}")
    return _noting_undefined(_with_legend(figure), study)


def rounds(study: Study) -> Figure | None:
    figure, panels = _side_by_side(study)
    measure = study.leading
    columns = {"mean": "mean", measure.tail: "p90" if measure.name == ERROR else "tail"}
    for index, (name, runs) in enumerate(study.runs.items()):
        for panel, (key, stored) in zip(panels, columns.items(), strict=True):
            by_round = defaultdict(list)
            for run in runs.values():
                for split in ("validation", "test"):
                    column = run.history.get(f"{split}_{stored}_{measure.name}", np.empty(0))
                    for row in np.flatnonzero(np.isfinite(column)):
                        by_round[row + 1].append(study.unit.scale * column[row])
                        panel.set(xlabel="round", ylabel=f"{key} {split} {study.unit.name}")
            if points := sorted((number, np.mean(values)) for number, values in by_round.items()):
                dots: Any = {"marker": "."} if len(points) < 30 else {}
                label = name if key == "mean" else ""
                panel.plot(*zip(*points, strict=True), label=label, **_line(index), **dots)
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _with_legend(figure) if panels[0].lines else None


def tradeoff(study: Study) -> Figure | None:
    figure, panels = _side_by_side(study)
    for panel, key in zip(panels, (study.leading.tail, "worst_decile"), strict=True):
        families = defaultdict(list)
        for index, (name, runs) in enumerate(study.runs.items()):
            both = np.array([study.statistic(runs.values(), it) for it in ("mean", key)])
            x, y = study.unit.scale * both[:, ~np.isnan(both).any(axis=0)]
            if not (len(x) and np.abs([x, y]).max() < HUGE):
                continue
            spread = {"xerr": x.std(ddof=1), "yerr": y.std(ddof=1)} if len(x) > 1 else {}
            style: Any = {"color": colour(index), "elinewidth": 0.8, **spread}
            marker = MARKERS[index % len(MARKERS)]
            label = name if panel is panels[0] else ""
            panel.errorbar(x.mean(), y.mean(), fmt=marker, label=label, **style)
            if last := re.fullmatch(r"(.*=)(-?\d*\.?\d+(e-?\d+)?)( \(ε=.*\))?", name):
                families[last[1]].append((float(last[2]), x.mean(), y.mean()))
        for points in families.values():
            panel.plot(*np.array(sorted(points)).T[1:], color="0.6", linewidth=0.8, zorder=0)
        panel.set(xlabel=f"mean {study.unit.name}", ylabel=f"{HEADINGS[key]} {study.unit.name}")
    return _noting_undefined(_with_legend(figure), study) if panels[0].lines else None


@np.errstate(invalid="ignore")
def gains(study: Study) -> Figure | None:
    pairs = {name: study.pairs(name) for name in study.runs if name != study.baseline}
    scores = {name: study.paired_scores(theirs) for name, theirs in pairs.items() if theirs}
    names = [name for name in scores if scores[name].size]
    if not names:
        return None
    figure, panels = panel_grid(len(names), min(len(names), 3), 2.3)
    for panel, name in zip(panels, names, strict=True):
        before, after = study.unit.scale * scores[name]
        index = list(study.runs).index(name)
        _dots(panel, before, after - before, index)
        panel.axhline(0, color="0.15", linewidth=0.8)
        name_panel(panel, name, index, 84 // min(len(names), 3))
        losses = study.leading.sign * (after - before)
        corner_note(panel, f"{(losses < 0).mean():.0%} gain\n{(losses > 0).mean():.0%} lose")
    labelled(figure, f"{study.unit.name} under {shortened(study.baseline, 40)}", "change")
    return _noting_undefined(figure, study)


def sizes(study: Study) -> Figure | None:
    figure, panels = _side_by_side(study)
    for index, (name, runs) in enumerate(study.runs.items()):
        size = np.concatenate([run.sizes for run in runs.values()])
        values = study.unit.scale * np.concatenate(list(map(study.scores, runs.values())))
        size, values = size[~np.isnan(values)], values[~np.isnan(values)]
        if not len(values):
            continue
        groups = _groups(size)
        middles = [np.median(size[group]) for group in groups]
        found = [defined_statistics(values[it], study.leading.higher_is_better) for it in groups]
        panels[0].plot(middles, [it["mean"] for it in found], ".", label=name, **_line(index))
        panels[1].plot(middles, [it["tail"] for it in found], ".", **_line(index))
    for panel, key in zip(panels, ("mean", study.leading.tail), strict=True):
        panel.set(xlabel="examples of a test user", ylabel=f"{key} {study.unit.name}")
        _log_if_wide(panel, study.first.sizes)
    return _noting_undefined(_with_legend(figure), study) if panels[0].lines else None


def weights(study: Study) -> Figure | None:
    names = [name for name, runs in study.runs.items() if all(it.weights for it in runs.values())]
    if not names:
        return None
    figure, panels = panel_grid(len(names), min(len(names), 3), 2.3)
    for panel, name in zip(panels, names, strict=True):
        tally, index = next(iter(study.runs[name].values())).weights, list(study.runs).index(name)
        seen = tally["rounds"] > 0
        size, drawn, weight = tally["examples"][seen], tally["rounds"][seen], tally["weight"][seen]
        weight = weight / drawn * drawn.sum() / weight.sum()
        is_corrupt = tally["corrupt"][seen] == 1 if "corrupt" in tally else None
        _dots(panel, size, weight, index, is_corrupt)
        _log_if_wide(panel, size)
        name_panel(panel, name, index, 84 // min(len(names), 3))
        top = np.sort(weight)[-math.ceil(len(weight) / 10) :].sum() / weight.sum()
        note = f"top tenth: {top:.0%}"
        corner_note(panel, note if is_corrupt is None else f"{note}\ncrosses: corrupt users")
    return labelled(figure, "examples of a training user", "relative weight")


def images(study: Study) -> Figure | None:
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


class Entry(NamedTuple):
    """The title and the caption have blanks for `words_for` to fill."""

    title: str
    caption: str
    draw: Callable[[Study], Figure | None]


FIGURES = {
    "histograms": Entry(
        "Every user's {metric}", "Each user's test {metric}. Seeds are pooled.", histograms
    ),
    "quantiles": Entry(
        "{Metric} by quantile",
        "Test {metric} from the {first}-served user to the {last}, and how far that is from the "
        "baseline.",
        quantiles,
    ),
    "tradeoff": Entry(
        "The mean against the tail",
        "{corner} is better. Lines join one rule's values of a parameter.",
        tradeoff,
    ),
    "gains": Entry(
        "Who gains and who loses",
        "A dot is a test user, who gains if it is {side} the line.",
        gains,
    ),
    "rounds": Entry(
        "{Metric} by round",
        "Held-out {metric} during training: of at most 100 users, unless --evaluate-every was "
        "given.",
        rounds,
    ),
    "sizes": Entry(
        "{Metric} against user size",
        "Test {metric} by a user's number of examples, in groups of about as many users each.",
        sizes,
    ),
    "weights": Entry(
        "Where the weight went",
        "A dot is a training user's weight per round drawn, in the first seed; 1 is average.",
        weights,
    ),
    "images": Entry(
        "The worst-served users' images", "Some examples of each of the worst-served users.", images
    ),
}


def words_for(measure: Measure) -> dict[str, str]:
    names = {"metric": measure.name, "Metric": "Error" if measure.name == ERROR else measure.name}
    if measure.higher_is_better:
        return names | {"first": "worst", "last": "best", "corner": "Upper right", "side": "above"}
    return names | {"first": "best", "last": "worst", "corner": "Lower left", "side": "below"}


def _noting_undefined(figure: Figure, study: Study) -> Figure:
    if note := undefined_note(study.summaries, study.leading):
        figure.suptitle(note, fontsize=9)
    return figure


def _side_by_side(study: Study) -> tuple[Figure, list[Axes]]:
    return panel_grid(2, 2, 2.6 + 0.1 * len(study.runs), share=False)


def _with_legend(figure: Figure) -> Figure:
    handles, names = figure.axes[0].get_legend_handles_labels()
    labels = [shortened(name, 70) for name in names]
    columns = 3 if max(map(len, labels), default=0) < 40 else 2
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _dots(
    panel: Axes,
    x: NDArray[Any],
    y: NDArray[Any],
    index: int,
    crossed: NDArray[np.bool_] | None = None,
) -> None:
    shown = np.random.default_rng(0).permutation(len(x))[:MAX_DOTS]
    few = len(x) < 100
    style: Any = {"alpha": 0.9, "markersize": 7} if few else {"alpha": 0.3, "markersize": 4}
    style["color"] = colour(index)
    panel.plot(x[shown], y[shown], ".", markeredgewidth=0, rasterized=not few, **style)
    if crossed is not None:
        shown = shown[crossed[shown]]
        style |= {"color": "black", "alpha": 0.8, "markeredgewidth": 0.8}
        panel.plot(x[shown], y[shown], "x", rasterized=not few, **style)


def _groups(values: NDArray[Any]) -> list[NDArray[np.bool_]]:
    edges = np.quantile(values, np.arange(1, MAX_BINS) / MAX_BINS)
    numbers = np.searchsorted(edges, values)
    return [numbers == number for number in np.unique(numbers)]


def _log_if_wide(panel: Axes, values: NDArray[Any]) -> None:
    if is_wide(values):
        use_log_axis(panel)


def _line(index: int) -> dict[str, Any]:
    linestyle = ("-", "--", ":")[index // 6 % 3]
    return {"color": colour(index), "linestyle": linestyle, "linewidth": 1.3}
