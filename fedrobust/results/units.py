"""How a metric's numbers are written."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

UNDEFINED = "undefined"
HUGE = 1e15


class Unit(NamedTuple):
    """Shares are shown as percentages, and other numbers as they are."""

    name: str
    scale: float
    style: str

    @classmethod
    def percent(cls, name: str) -> "Unit":
        return cls(f"{name} in %", 100, ".2f")

    @classmethod
    def plain(cls, name: str, typical: float) -> "Unit":
        """Give numbers of this size four digits."""
        decimals = 3 - math.floor(math.log10(abs(typical) or 1))
        return cls(name, 1, f".{min(max(decimals, 0), 12)}f")

    def __call__(self, value: float, sign: str = "") -> str:
        if math.isnan(value):
            return UNDEFINED
        return format(self.scale * value, sign + (self.style if abs(value) < HUGE else ".3g"))

    def spread(self, by_seed: ArrayLike) -> str:
        """Give the mean of those that are defined, and the standard deviation of several."""
        every = np.asarray(by_seed, np.float64)
        values = every[~np.isnan(every)]
        if not len(values):
            return UNDEFINED
        text = self(values.mean())
        if len(values) > 1 and np.abs(values).max() < HUGE:
            text += f"±{self(values.std(ddof=1))}"
        return text if len(values) == len(every) else f"{text} (in {len(values)} of {len(every)})"


PERCENT = Unit.percent("error")
