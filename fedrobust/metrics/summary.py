"""Summaries of per-user values. Every user counts once, whatever their size."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# Errors that differ by less than this share are equal: some were computed in float32.
TOLERANCE = 1e-6
ERROR_KEYS = "mean_error", "p10_error", "p90_error", "worst_decile_error"


class Described(Protocol):
    """What a summary must know of a metric. Reports have that without loading torch."""

    @property
    def higher_is_better(self) -> bool: ...

    @property
    def is_share(self) -> bool: ...


@np.errstate(invalid="ignore")
def error_statistics(errors: NDArray[np.float64]) -> dict[str, float]:
    ranked = np.sort(errors)
    p10, p90 = np.percentile(ranked, [10, 90])
    worst_tenth = ranked[-math.ceil(len(errors) / 10) :]
    values = errors.mean(), p10, p90, worst_tenth.mean()
    return dict(zip(ERROR_KEYS, map(float, values), strict=True))


def metric_statistics(values: NDArray[np.float64], metric: Described) -> dict[str, Any]:
    """Summarise the users for whom the metric is defined, and count them and the others.

    `tail` is p90, or p10 where higher is better. JSON has no NaN and no infinity, so a statistic
    that is not finite is None.
    """
    statistics = defined_statistics(values, metric.higher_is_better)
    undefined = int(np.isnan(values).sum())
    return {
        **{name: value if math.isfinite(value) else None for name, value in statistics.items()},
        "users": len(values) - undefined,
        "undefined": undefined,
        "higher_is_better": bool(metric.higher_is_better),
        "is_share": bool(metric.is_share),
    }


@np.errstate(invalid="ignore", over="ignore")
def defined_statistics(values: NDArray[np.float64], higher_is_better: bool) -> dict[str, float]:
    """Leave NaN out. With nothing else, every statistic is NaN."""
    defined = values[~np.isnan(values)]
    if not len(defined):
        defined = np.array([np.nan])
    ranked = np.sort(defined)
    p10, p90 = percentiles(ranked, np.array([10, 90]))
    if higher_is_better:
        ranked = ranked[::-1]
    statistics = {
        "mean": defined.mean(),
        "p10": p10,
        "p90": p90,
        "tail": p10 if higher_is_better else p90,
        "worst_decile": ranked[-math.ceil(len(ranked) / 10) :].mean(),
        "worst": ranked[-1],
    }
    return {name: float(value) for name, value in statistics.items()}


@np.errstate(invalid="ignore")
def percentiles(values: NDArray[np.float64], levels: NDArray[Any]) -> NDArray[np.float64]:
    """As NumPy's, which gives NaN beside an infinite value."""
    between = np.percentile(values, levels)
    if np.isfinite(between).all():
        return between
    lower, higher = (np.percentile(values, levels, method=it) for it in ("lower", "higher"))
    return np.where(np.isfinite(between), between, (lower + higher) / 2)
