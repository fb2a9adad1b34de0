"""Finished runs, as `simulate` and `sweep` return them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import nn

from fedrobust._util.arrays import Arrays
from fedrobust._util.indices import Indices
from fedrobust.data.labels import REGRESSION, SEQUENCE
from fedrobust.data.split import RowLayout
from fedrobust.errors import InputError
from fedrobust.models.state import with_state
from fedrobust.models.tasks import Task, task_for
from fedrobust.results.checkpoint import Ending, Failure
from fedrobust.results.predictor import ModelSignature, Predictor, is_without_model
from fedrobust.results.rows import headline
from fedrobust.settings import Settings


class Shared(NamedTuple):
    """What the results of one call have in common. A deployment's rows stay with its nodes."""

    signature: ModelSignature
    task: Task
    layout: RowLayout | None


class _ConstantModel(nn.Module):
    def __init__(self, answer: torch.Tensor) -> None:
        super().__init__()
        self.answer = nn.Buffer(answer)

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        first, *_ = *inputs, *named.values()
        return self.answer.expand(len(first), *self.answer.shape)


class _NoModel(nn.Module):
    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("in the local baseline each user had a model of their own; none is kept")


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
    _layout: RowLayout | None

    @classmethod
    def of(cls, ending: Ending, history: Arrays, module: nn.Module, shared: Shared) -> Self:
        """Build it from what a checkpoint holds."""
        summary, task = dict(ending.summary), shared.task
        signature = shared.signature.fitted(ending.scaling)

        def repeated(rows: int, *keys: str) -> Arrays:
            return {key: np.broadcast_to(summary[key], rows) for key in keys}

        if is_without_model(summary):
            module, task = _baseline_model(ending, signature), task_for(signature.task, None)
            signature = replace(signature, threshold=0.0)
        else:
            module = with_state(module, ending.model)
        return cls(
            module,
            ending.scaling,
            signature,
            task,
            summary,
            repeated(len(ending.users["user"]), "strategy", "seed") | ending.users,
            repeated(summary["rounds"], "dataset") | history,
            ending.weights,
            shared.layout,
        )

    @property
    def has_trained_model(self) -> bool:
        """False for the baselines `local` and `constant`."""
        return not is_without_model(self.summary)

    def rows(self, split: str) -> Indices:
        """Return the positions, in the rows as they were given, of those in a split.

        Args:
            split: `"train"`, `"validation"` or `"test"`.
        """
        if self._layout is None:
            raise InputError("a deployment's rows stay on its nodes")
        return self._layout.rows(split, Settings(**self.summary["settings"]))

    def __repr__(self) -> str:
        return f"<Result of {self.summary['strategy']}: {headline(self.summary)}>"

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

        return as_html(self.results, self.failures) if self.results else None


def _baseline_model(ending: Ending, signature: ModelSignature) -> nn.Module:
    answer = ending.model.buffers
    if not len(answer):
        return _NoModel()
    if signature.task == REGRESSION:
        unit, origin = ending.scaling.target
        answer = (answer - origin) / unit
    positions = signature.target_shape if signature.task == SEQUENCE else ()
    return _ConstantModel(torch.tensor(answer, dtype=torch.float32).expand(*positions, -1))
