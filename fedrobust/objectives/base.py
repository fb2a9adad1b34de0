"""The interface of a local objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedrobust.objectives.loss import Loss


@dataclass(frozen=True)
class Batch:
    """Examples, and what an objective must know about them.

    Attributes:
        pixels: Whether the inputs, and any perturbed ones, lie between 0 and 1.
        groups: Each example's value of a sensitive attribute, numbered from 0.
    """

    inputs: Tensor
    targets: Tensor
    pixels: bool = False
    groups: Tensor | None = None
    loss: Loss = field(default_factory=Loss)


class Objective(ABC):
    def begin(self, shared: Tensor | None = None) -> None:  # noqa: B027
        """Prepare for another user, with whatever the server has worked out for this round."""

    @abstractmethod
    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the number to descend."""


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Search for inputs with dropout off, and without touching BatchNorm's statistics."""
    modes = {part: part.training for part in model.modules()}
    for part in modes:
        # cuDNN gives a recurrent layer's gradients in training mode only.
        part.training = isinstance(part, nn.RNNBase) and not part.dropout
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


@torch.enable_grad()
def slope(score: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Return the gradient of each example's score with respect to its own inputs."""
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(score(inputs).sum(), inputs)[0]
