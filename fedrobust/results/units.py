"""How errors are shown."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Unit(NamedTuple):
    """How errors are shown: rates as percentages, and a regression's as they are."""

    name: str
    scale: float
    style: str

    @classmethod
    def of(cls, run: Mapping[str, Any]) -> "Unit":
        if run.get("task") != "regression":
            return PERCENT
        decimals = 3 - math.floor(math.log10(run["mean_error"] or 1))
        return cls("mean absolute error", 1, f".{min(max(decimals, 0), 12)}f")

    def __call__(self, error: float, sign: str = "") -> str:
        return format(self.scale * error, sign + self.style)

    def spread(self, errors: ArrayLike) -> str:
        """Give the mean, and the standard deviation if there are several."""
        values = np.asarray(errors)
        return self(values.mean()) + (f"±{self(values.std(ddof=1))}" if len(values) > 1 else "")


PERCENT = Unit("error in %", 100, ".2f")
