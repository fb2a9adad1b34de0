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

LossFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    """A user's `function(outputs, targets)`, or else cross-entropy or squared error.

    Targets are class numbers, or floats for regression. A model with a single output is given
    them as floats in the shape of that output, as `nn.BCEWithLogitsLoss` and `nn.MSELoss` expect.
    Examples whose label is `ignored` by the function are neither right nor wrong. A single
    output above `threshold` means class 1.
    """

    function: LossFunction | None = None
    ignored: tuple[int, ...] = ()
    threshold: float = 0.0

    @property
    def is_default(self) -> bool:
        return self.function is None

    @property
    def is_cross_entropy(self) -> bool:
        function = self.function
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

    def of_batch(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = self.unreduced(outputs, targets)
        return value.mean() if value.ndim else value

    def unreduced(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.function is None:
            return _default(outputs, targets, "mean")
        return self.function(outputs, _fitted(targets, outputs))

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each example's loss, as if it were alone in its batch."""
        if self.function is None:
            return _default(outputs, targets, "none").flatten()
        return torch.vmap(self.of_batch)(outputs[:, None], targets[:, None])

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return 1 for each wrong class, or the absolute error of each regression target."""
        regression = targets.is_floating_point()
        miss = predictions(outputs, self.threshold, regression) - targets
        return miss.abs() if regression else (miss != 0).float()

    def counts(self, targets: NDArray[Any]) -> NDArray[np.bool_]:
        return ~np.isin(targets, self.ignored) if self.ignored else np.ones(len(targets), bool)

    def is_a_mean(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether a batch's loss is the mean of its examples', which class weights break."""
        # A model that starts from zero gives equal losses, in which no weights would show.
        varied = torch.arange(outputs.numel(), device=outputs.device).sin().view(outputs.shape)
        outputs = outputs / 2 + (1 + varied) / 4
        each = self.each(outputs, targets)
        pairs = torch.stack([torch.arange(len(each)), torch.arange(len(each)).roll(1)], dim=1)
        return all(
            torch.allclose(self.of_batch(outputs[rows], targets[rows]), each[rows].mean(), 1e-4)
            for rows in (slice(None), *pairs)
        )

    def tipping_point(self) -> float:
        """Where a single output tips to class 1: at 0 for a logit, and at 0.5 for a probability."""
        if self.function is None:
            return 0.0

        def at(output: float, label: int) -> Tensor:
            return self.of_batch(torch.full((2, 1), output), torch.full((2,), label))

        with suppress(Exception):  # nn.BCELoss refuses what is not a probability
            # A hinge without a margin is flat on the right side, and a clamped probability on both.
            is_hinge = at(-1.0, 0) == at(0.0, 0) and at(-1.0, 1) > at(0.0, 1)
            if at(-1.0, 0) < at(0.0, 0) or is_hinge:
                return 0.0
        return 0.5


def load_loss(text: str) -> LossFunction:
    """Return a loss from a user's file, or by the name of its class in `torch.nn`."""
    classes = {name: getattr(nn, name) for name in dir(nn) if name.endswith("Loss")}
    spec = parse_spec("loss", text, classes, files=True)
    if isinstance(spec.factory, type):
        return spec.build()
    return partial(spec.factory, **spec.values) if spec.values else spec.factory


def predictions(outputs: Tensor, threshold: float, regression: bool) -> Tensor:
    if not _is_single(outputs):
        return outputs.argmax(dim=1)
    return outputs.flatten() if regression else (outputs.flatten() > threshold).long()


def with_batch_axis(outputs: Tensor, examples: int) -> Tensor:
    """A model that ends in `squeeze()` loses this axis on a single example."""
    return outputs[None] if examples == 1 and outputs.shape[:1] != (1,) else outputs


def class_scores(outputs: Tensor) -> Tensor:
    """Return a logit per class, also for a model that gives one logit for two."""
    return functional.pad(outputs.view(-1, 1), (1, 0)) if _is_single(outputs) else outputs


def _is_single(outputs: Tensor) -> bool:
    return outputs.shape[1:] in ((), (1,))


def _fitted(targets: Tensor, outputs: Any) -> Tensor:
    if not torch.is_tensor(outputs):  # several heads, in training mode; the first is the main one
        outputs = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    return targets.float().view(outputs.shape) if _is_single(outputs) else targets


def _default(outputs: Tensor, targets: Tensor, reduction: str) -> Tensor:
    if not _is_single(outputs):
        return functional.cross_entropy(outputs, targets, reduction=reduction)
    if targets.is_floating_point():
        return functional.mse_loss(outputs, _fitted(targets, outputs), reduction=reduction)
    return functional.binary_cross_entropy_with_logits(
        outputs, _fitted(targets, outputs), reduction=reduction
    )
