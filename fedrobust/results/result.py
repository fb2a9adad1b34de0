"""Finished runs, as `simulate` and `sweep` return them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from fedrobust._util.arrays import Arrays
from fedrobust.data.federation import TEST
from fedrobust.models.state import with_state
from fedrobust.results.checkpoint import Ending, Failure
from fedrobust.results.predictor import ModelSignature, Predictor
from fedrobust.results.rows import Errors


@dataclass(frozen=True, eq=False, repr=False)
class Result(Predictor):
    """A trained model and how well it serves each user. A notebook shows its table and histogram.

    Attributes:
        summary: Statistics over test users and the configuration, as in `summary.json`.
        users: Columns by name, as in `users.csv`.
        history: Columns by name, one row a round.
        weights: Columns by name: each training user's rounds and total weight.
    """

    summary: dict[str, Any]
    users: Arrays
    history: Arrays
    weights: Arrays

    @classmethod
    def of(
        cls, ending: Ending, history: Arrays, module: nn.Module, signature: ModelSignature
    ) -> Self:
        """Build it from what a checkpoint holds."""
        summary = dict(ending.summary)

        def repeated(rows: int, *keys: str) -> Arrays:
            return {key: np.broadcast_to(summary[key], rows) for key in keys}

        return cls(
            with_state(module, ending.model),
            ending.scaling,
            signature.fitted(ending.scaling),
            summary,
            repeated(len(ending.users["user"]), "strategy", "seed") | ending.users,
            repeated(summary["rounds"], "dataset") | history,
            ending.weights,
        )

    def __repr__(self) -> str:
        style = ".2%" if self.signature.classes else ".4g"
        mean, p90 = self.summary["mean_error"], self.summary["p90_error"]
        errors = f"mean error {mean:{style}}, p90 {p90:{style}}"
        return f"<Result of {self.summary['strategy']}: {errors}>"

    def _repr_html_(self) -> str | None:
        return Outcome([self], [])._repr_html_()


class Outcome(NamedTuple):
    """What a sweep returns. A notebook shows its table and histograms.

    Attributes:
        results: The finished runs, in the order of the seeds and then of the strategies.
        failures: The `strategy`, `seed` and `error` of each run that diverged or raised.
    """

    results: list[Result]
    failures: list[Failure]

    def _repr_html_(self) -> str | None:
        from fedrobust.results.notebook import as_html

        if not self.results:
            return None
        summaries = [result.summary for result in self.results]
        return as_html(summaries, errors_by_strategy(self.results), self.failures)


def errors_by_strategy(results: Sequence[Result]) -> Errors:
    errors: dict[str, list[dict[str, float]]] = {}
    for result in results:
        tested = result.users["split"] == TEST
        users, values = result.users["user"][tested], result.users["error"][tested]
        by_user = dict(zip(map(str, users), values, strict=True))
        errors.setdefault(result.summary["strategy"], []).append(by_user)
    return errors
