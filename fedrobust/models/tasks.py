"""How a model is called on a batch, what its loss is, and what it predicts."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust._util.specs import parse_spec
from fedrobust.data.fields import TARGETS, Fields
from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, PADDING, REGRESSION, SEQUENCE
from fedrobust.errors import InputError

# The inputs by their names, or under "x" if they have none. For the loss, the targets under "y".
Batch = Mapping[str, Tensor]


class Task(ABC):
    """Subclass the built-in task that has your kind of labels, and override what differs.

    Attributes:
        kind: The labels that it takes, as `Federation.task` names them.
    """

    kind: str

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Return the outputs for a batch without its targets: the `logits`, if there are any."""
        outputs = model(batch["x"]) if batch.keys() == {"x"} else model(**batch)
        if isinstance(outputs, Mapping):
            return outputs.get("logits", outputs)
        return getattr(outputs, "logits", outputs)

    @abstractmethod
    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        """Return each example's summed loss, and its count or one count for all.

        A batch's loss, and a user's, is the total of the sums over the total of the counts.
        """

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """Return what is compared with the targets, in their shape."""


class Classification(Task):
    """Cross-entropy of a logit per class, or of one logit for two classes."""

    kind = CLASSIFICATION

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        if not is_single(outputs):
            return functional.cross_entropy(outputs, batch[TARGETS], reduction="none"), 1
        logits, labels = outputs.flatten(), batch[TARGETS].to(outputs.dtype)
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none"), 1

    def predictions(self, outputs: Tensor) -> Tensor:
        return (outputs.flatten() > 0).long() if is_single(outputs) else outputs.argmax(dim=1)


class Regression(Task):
    """Squared error, averaged over an example's amounts."""

    kind = REGRESSION

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        targets = batch[TARGETS]
        squares = functional.mse_loss(outputs.view(targets.shape), targets, reduction="none")
        return squares if squares.ndim == 1 else squares.mean(dim=1), 1

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.flatten() if is_single(outputs) else outputs


class Multilabel(Task):
    """Binary cross-entropy of a logit per label, averaged over an example's labels."""

    kind = MULTILABEL

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        labels = batch[TARGETS].to(outputs.dtype)
        each = functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        return each.mean(dim=1), 1

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs > 0


class Sequence(Task):
    """Cross-entropy at each position that is not padding. Every such token counts once.

    >>> batch = {"y": torch.tensor([[0, 1], [1, -100]])}
    >>> Sequence().loss(torch.zeros(2, 2, 2), batch)
    (tensor([1.3863, 0.6931]), tensor([2, 1]))
    """

    kind = SEQUENCE

    def loss(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        tokens = batch[TARGETS]
        each = functional.cross_entropy(outputs.flatten(0, 1), tokens.flatten(), reduction="none")
        return each.view(tokens.shape).sum(dim=1), (tokens != PADDING).sum(dim=1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=2)


TASKS: dict[str, type[Task]] = {
    task.kind: task for task in (Classification, Regression, Multilabel, Sequence)
}


def load_task(given: Task | str) -> Task:
    task = parse_spec("task", given, TASKS, files=True).build() if isinstance(given, str) else given
    if not (isinstance(task, Task) and getattr(task, "kind", None) in TASKS):
        raise InputError(
            f"a task must be a fedrobust.Task whose kind is one of {', '.join(TASKS)}; got {task!r}"
        )
    return task


def task_for(kind: str, given: Task | str | None) -> Task:
    """Return the task that was asked for, if it takes this kind of labels, or else theirs."""
    task = load_task(kind if given is None else given)
    if task.kind != kind:
        raise InputError(
            f"the task is {task.kind}, but the data's labels were read for {kind}; "
            f"load the data with task={task.kind!r}"
        )
    return task


def is_own(task: Task) -> bool:
    return type(task) is not TASKS[task.kind]


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(TASKS[task.kind], method)


def is_single(outputs: Tensor) -> bool:
    return outputs.shape[1:] in ((), (1,))


def named_inputs(inputs: Tensor, fields: Fields) -> dict[str, Tensor]:
    """Undo `data.fields.packed`."""
    if len(fields) < 2:
        return {fields[0].name if fields else "x": inputs}
    parts = inputs.split([field.size for field in fields], dim=1)
    return {
        field.name: part.to(getattr(torch, field.dtype)).reshape(-1, *field.shape).contiguous()
        for field, part in zip(fields, parts, strict=True)
    }


class Called(nn.Module):
    """A model as its task calls it, so that all else sees one tensor go in and one come out."""

    def __init__(self, module: nn.Module, task: Task, fields: Fields) -> None:
        super().__init__()
        # A task of its own, or the loss would seem to read the model.
        self.module, self._task, self._fields = module, copy.deepcopy(task), fields

    def forward(self, inputs: Tensor) -> Any:
        return self._task.forward(self.module, named_inputs(inputs, self._fields))
