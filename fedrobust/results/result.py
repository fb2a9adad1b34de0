"""One finished run."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedrobust._util.arrays import Arrays, section
from fedrobust.data.scaling import Scaling
from fedrobust.models.state import ModelState, with_state
from fedrobust.results.checkpoint import as_facts
from fedrobust.results.predictor import ModelSignature, Predictor


@dataclass(frozen=True, eq=False, repr=False)
class Result(Predictor):
    """A trained model and how well it serves each user.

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
    def from_checkpoint(
        cls, checkpoint: Arrays, module: nn.Module, interface: ModelSignature
    ) -> Self:
        summary, users = as_facts(checkpoint["summary"]), section(checkpoint, "users")
        scaling = Scaling(**section(checkpoint, "scaling"))

        def repeated(rows: int, *keys: str) -> dict[str, NDArray[Any]]:
            return {key: np.broadcast_to(summary[key], rows) for key in keys}

        return cls(
            with_state(module, ModelState(**section(checkpoint, "final"))),
            scaling,
            interface.fitted(scaling),
            summary,
            repeated(len(users["user"]), "strategy", "seed") | users,
            repeated(summary["rounds"], "dataset") | section(checkpoint, "history"),
            section(checkpoint, "weights"),
        )

    def __repr__(self) -> str:
        style = ".2%" if self.interface.classes else ".4g"
        mean, p90 = (format(self.summary[key], style) for key in ("mean_error", "p90_error"))
        return f"<Result of {self.summary['strategy']}: mean error {mean}, p90 {p90}>"


class Failure(NamedTuple):
    strategy: str
    seed: int
    error: str


class Outcome(NamedTuple):
    """A sweep's finished runs in the order of its plan, and those that diverged or raised."""

    results: list[Result]
    failures: list[Failure]
