"""The interface of a local objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedrobust.models.loss import Loss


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
    """What a user minimises on a batch. Only `__call__` is required."""

    def begin(self, shared: Tensor | None = None) -> None:  # noqa: B027
        """Prepare for another user, with whatever the server has worked out for this round."""

    @abstractmethod
    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the number to descend."""


@contextmanager
def eval_mode(model: nn.Module, batch_norm: bool = False) -> Iterator[None]:
    """Turn dropout off, and unless `batch_norm` is set, leave BatchNorm's statistics alone."""
    with ExitStack() as stack:
        for part in model.modules():
            changes: dict[str, object] = {"training": False}
            if isinstance(part, nn.RNNBase):  # cuDNN gives its gradients in training mode only
                changes = {"training": True, "dropout": 0}
            if not (batch_norm and isinstance(part, nn.modules.batchnorm._BatchNorm)):
                for name, value in changes.items():
                    stack.callback(setattr, part, name, getattr(part, name))
                    setattr(part, name, value)
        yield


@torch.enable_grad()
def input_gradient(score: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Return the gradient of each example's score with respect to its own inputs."""
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(score(inputs).sum(), inputs)[0]
