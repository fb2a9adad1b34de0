"""Summaries of per-user errors. Every user counts once, whatever their size."""

import math

import numpy as np
from numpy.typing import NDArray

# Errors that differ by less than this share are equal: some were computed in float32.
TOLERANCE = 1e-6
HEADINGS = {
    "mean_error": "mean",
    "p10_error": "p10",
    "p90_error": "p90",
    "worst_decile_error": "worst 10%",
}


@np.errstate(invalid="ignore")
def error_statistics(errors: NDArray[np.float64]) -> dict[str, float]:
    ranked = np.sort(errors)
    p10, p90 = np.percentile(ranked, [10, 90])
    worst_tenth = ranked[-math.ceil(len(errors) / 10) :]
    values = errors.mean(), p10, p90, worst_tenth.mean()
    return dict(zip(HEADINGS, map(float, values), strict=True))
