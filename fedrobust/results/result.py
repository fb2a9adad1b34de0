"""One finished run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedrobust.data.scaling import Scaling
from fedrobust.data.split import TEST

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A trained model and how well it serves each user.

    Attributes:
        model: The trained module, on the CPU and in evaluation mode.
        scaling: Turns raw examples into the model's inputs.
        summary: Statistics over test users and the configuration, as in `summary.json`.
        users: Columns by name, as in `users.csv`.
        history: Columns by name, one row a round.
    """

    model: nn.Module
    scaling: Scaling
    summary: dict[str, Any]
    users: Columns
    history: Columns

    @property
    def test_errors(self) -> NDArray[np.float64]:
        return self.users["error"][self.users["split"] == TEST]

    def __repr__(self) -> str:
        return (
            "<Result of {strategy}: mean error {mean_error:.2%}, p90 {p90_error:.2%}>".format_map(
                self.summary
            )
        )


def by_strategy(results: Iterable[Result]) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {}
    for result in results:
        grouped.setdefault(result.summary["strategy"], []).append(result)
    return grouped
