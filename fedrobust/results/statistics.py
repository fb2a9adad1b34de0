"""Summaries of per-user errors. Every user counts once, whatever their size."""

import math

import numpy as np
from numpy.typing import NDArray


def error_statistics(errors: NDArray[np.float64]) -> dict[str, float]:
    worst_tenth = np.sort(errors)[-math.ceil(len(errors) / 10) :]
    return {
        "mean_error": float(errors.mean()),
        "p10_error": float(np.percentile(errors, 10)),
        "p90_error": float(np.percentile(errors, 90)),
        "worst_decile_error": float(worst_tenth.mean()),
    }
