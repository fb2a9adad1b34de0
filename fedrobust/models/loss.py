"""What training minimises, and what counts as an error."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedrobust._util.specs import parse_spec
from fedrobust.data.fields import TARGETS, Fields
from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, PADDING, SEQUENCE
from fedrobust.models.tasks import (
    Classification,
    Regression,
    Task,
    is_single,
    named_inputs,
    overrides,
)

LossFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    """A user's `function(outputs, targets)`, or else the task's loss.

    Targets are class numbers, or floats for regression. A model with a single output, or one for
    each label, is given them as floats in the shape of its outputs, as `nn.BCEWithLogitsLoss` and
    `nn.MSELoss` expect. Examples whose label is `ignored` by the function are neither right nor
    wrong. Such an output above `threshold` means class 1. Without a `task`, the targets' type
    chooses between classification and regression.
    """

    function: LossFunction | None = None
    ignored: tuple[int, ...] = ()
    threshold: float = 0.0
    task: Task | None = None
    fields: Fields = ()

    @property
    def is_default(self) -> bool:
        return self.function is None

    @property
    def is_cross_entropy(self) -> bool:
        function, task = self.function, self.task
        if task and (task.kind != CLASSIFICATION or overrides(task, "loss")):
            return False
        if type(function) is nn.CrossEntropyLoss:
            plain = function.weight is None and not function.label_smoothing
            return plain and function.ignore_index < 0 and function.reduction != "sum"
        return function is None or function is functional.cross_entropy

    def to(self, device: torch.device) -> "Loss":
        function = self.function
        if isinstance(function, nn.Module):
            tensors = *function.parameters(), *function.buffers()
            if any(tensor.device != device for tensor in tensors):
                return replace(self, function=copy.deepcopy(function).to(device))
        return self

    def of_batch(self, outputs: Tensor, targets: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Only a user's own task may need the inputs."""
        if self.is_default and type(self.task) is Classification and not is_single(outputs):
            return functional.cross_entropy(outputs, targets)  # faster with its own mean
        value = self.unreduced(outputs, targets, inputs)
        return value.mean() if value.ndim else value

    def unreduced(self, outputs: Tensor, targets: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Return the batch's loss, or numbers whose mean it is."""
        if self.function is None:
            sums, counts = self._of_task(outputs, targets, inputs)
            if torch.is_tensor(counts):
                total = counts.sum()
                return sums.sum() / total.where(total > 0, 1)
            return sums if counts == 1 else sums / counts
        if self.kind != SEQUENCE:
            return self.function(outputs, _fitted(targets, outputs))
        if _is_pytorchs(self.function):  # which want the classes on the second axis
            return self.function(outputs.flatten(0, -2), targets.flatten())
        if targets.ndim == 1:  # as the checks try a loss: sequences of one token
            return self.function(outputs[:, None], targets[:, None])
        return self.function(outputs, targets)

    def sums(
        self, outputs: Tensor, targets: Tensor, inputs: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each example's summed loss and its count, as if it were alone in its batch."""
        if self.function is None:
            sums, counts = self._of_task(outputs, targets, inputs)
        else:
            sums, counts = torch.vmap(self.of_batch)(outputs[:, None], targets[:, None]), 1
        return sums, counts.to(sums) if torch.is_tensor(counts) else torch.full_like(sums, counts)

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each example's summed loss."""
        return self.sums(outputs, targets)[0]

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return 1 for each wrong class, or the absolute error of each regression target."""
        regression = targets.is_floating_point()
        miss = predictions(outputs, self.threshold, regression) - targets
        return miss.abs() if regression else (miss != 0).float()

    def counts(self, targets: NDArray[Any]) -> NDArray[np.bool_]:
        """Say which targets are neither padding nor ignored."""
        left_out = (*self.ignored, PADDING) if self.kind == SEQUENCE else self.ignored
        return ~np.isin(targets, left_out) if left_out else np.ones(targets.shape, bool)

    def is_a_mean(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether a batch's loss is the mean of its examples', which class weights break."""
        if self.kind == SEQUENCE:  # what it makes of padding, a few rows would not show
            return False
        # A model that starts from zero gives equal losses, in which no weights would show.
        varied = torch.arange(outputs.numel(), device=outputs.device).sin().view(outputs.shape)
        outputs = outputs / 2 + (1 + varied) / 4
        each = self.each(outputs, targets)
        pairs = torch.stack([torch.arange(len(each)), torch.arange(len(each)).roll(1)], dim=1)
        return all(
            torch.allclose(self.of_batch(outputs[rows], targets[rows]), each[rows].mean(), 1e-4)
            for rows in (slice(None), *pairs)
        )

    def tipping_point(self, labels: int = 1) -> float:
        """Where a single output tips to class 1: at 0 for a logit, and at 0.5 for a probability."""
        if self.function is None:
            return 0.0

        def at(output: float, label: int) -> Tensor:
            targets = torch.full((2, labels) if self.kind == MULTILABEL else (2,), label)
            return self.of_batch(torch.full((2, labels), output), targets)

        with suppress(Exception):  # nn.BCELoss refuses what is not a probability
            # A hinge without a margin is flat on the right side, and a clamped probability on both.
            is_hinge = at(-1.0, 0) == at(0.0, 0) and at(-1.0, 1) > at(0.0, 1)
            if at(-1.0, 0) < at(0.0, 0) or is_hinge:
                return 0.0
        return 0.5

    @property
    def kind(self) -> str | None:
        return self.task.kind if self.task else None

    def _of_task(
        self, outputs: Tensor, targets: Tensor, inputs: Tensor | None
    ) -> tuple[Tensor, Tensor | int]:
        task = self.task or (Regression() if targets.is_floating_point() else Classification())
        batch = {TARGETS: targets}
        if inputs is not None and overrides(task, "loss"):
            batch |= named_inputs(inputs, self.fields)
        return task.loss(outputs, batch)


def load_loss(text: str) -> LossFunction:
    """Return a loss from a user's file, or by the name of its class in `torch.nn`."""
    classes = {name: getattr(nn, name) for name in dir(nn) if name.endswith("Loss")}
    spec = parse_spec("loss", text, classes, files=True)
    if isinstance(spec.factory, type):
        return spec.build()
    return partial(spec.factory, **spec.values) if spec.values else spec.factory


def predictions(outputs: Tensor, threshold: float, regression: bool) -> Tensor:
    """For one target an example."""
    if regression:
        return Regression().predictions(outputs)
    return Classification().predictions(outputs - threshold if is_single(outputs) else outputs)


def with_batch_axis(outputs: Tensor, examples: int) -> Tensor:
    """A model that ends in `squeeze()` loses this axis on a single example."""
    return outputs[None] if examples == 1 and outputs.shape[:1] != (1,) else outputs


def class_scores(outputs: Tensor) -> Tensor:
    """Return a logit per class, also for a model that gives one logit for two."""
    return functional.pad(outputs.view(-1, 1), (1, 0)) if is_single(outputs) else outputs


def _fitted(targets: Tensor, outputs: Any) -> Tensor:
    if not torch.is_tensor(outputs):  # several heads, in training mode; the first is the main one
        outputs = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    if targets.ndim > 1:
        return targets.float()
    return targets.float().view(outputs.shape) if is_single(outputs) else targets


def _is_pytorchs(function: LossFunction) -> bool:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__module__", "").startswith("torch.nn")
