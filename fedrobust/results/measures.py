"""A metric as finished runs describe it: its name, direction and unit, and its numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust.data.labels import REGRESSION
from fedrobust.results.units import Unit

ERROR = "error"
STATISTICS = "mean", "p10", "p90", "worst_decile"

Summary = dict[str, Any]


class Measure(NamedTuple):
    name: str
    higher_is_better: bool
    unit: Unit

    @property
    def sign(self) -> int:
        """Values times this are the larger, the worse they are."""
        return -1 if self.higher_is_better else 1

    @property
    def tail_level(self) -> int:
        return 10 if self.higher_is_better else 90

    @property
    def tail(self) -> str:
        return f"p{self.tail_level}"

    def statistics(self, scores: Summary) -> dict[str, float]:
        """Read them from a summary, or from a part of one such as its "validation".

        They are NaN where no user has a value, and there are none if it was not measured.
        """
        found = scores.get("metrics", {}).get(self.name)
        if found is None:  # format 1 and attacks have only these
            return {k: scores[f"{k}_error"] for k in STATISTICS} if self.name == ERROR else {}
        # JSON has None for infinity too, which is at the bad end unless the worst is finite.
        infinite = self.sign * (math.inf if found["worst"] is None else -math.inf)
        missing = infinite if found["users"] else math.nan
        values = {key: missing if found[key] is None else found[key] for key in STATISTICS}
        return values | {key: found[key] for key in ("users", "undefined")}

    def of_constant(self, constant: Summary) -> dict[str, float]:
        """Return a constant prediction's values by user id, which are kept for a few users."""
        by_user = constant.get("by_user", {ERROR: constant.get("errors", {})}).get(self.name, {})
        return {user: math.nan if value is None else value for user, value in by_user.items()}

    def worst_first(self, values: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the positions of the values that are defined."""
        order = np.argsort(-self.sign * values, kind="stable")
        return order[~np.isnan(values[order])]


def measures_of(summaries: Sequence[Summary]) -> list[Measure]:
    """Return the metrics that all these runs have, with the leading one first."""
    first, *others = map(_described, summaries)
    shared = [name for name in first if all(it.get(name) == first[name] for it in others)]
    leaders = [summary.get("metric", ERROR) for summary in summaries]
    leader = next((name for name in leaders if name in shared), ERROR)
    return [measure_of(summaries, name) for name in dict.fromkeys([leader, *shared])]


def measure_of(summaries: Sequence[Summary], name: str) -> Measure:
    higher_is_better, is_share = _described(summaries[0])[name]
    measure = Measure(name, higher_is_better, Unit.percent(name))
    if is_share:
        return measure
    means = (measure.statistics(summary)["mean"] for summary in summaries)
    typical = next(filter(math.isfinite, means), 1)
    return measure._replace(
        unit=Unit.plain("mean absolute error" if name == ERROR else name, typical)
    )


def metric_names(summary: Summary) -> list[str]:
    return list(_described(summary))


def defined_mean(values: Iterable[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined)) if defined else math.nan


def _described(summary: Summary) -> dict[str, tuple[bool, bool]]:
    """Whether higher is better, and whether it is a share, for each of a run's metrics."""
    found: Mapping[str, Summary] = summary.get("metrics", {})
    described = {name: (it["higher_is_better"], it["is_share"]) for name, it in found.items()}
    return described | {ERROR: (False, summary.get("task") != REGRESSION)}
