"""Fairness as independence between the prediction and a sensitive attribute."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from fedrobust._util.errors import require_between, require_positive
from fedrobust.errors import InputError
from fedrobust.models.loss import class_scores
from fedrobust.objectives.base import Batch, Objective

SMALLEST_SHARE = 1e-12


def joint_counts(probabilities: Tensor, groups: Tensor, count: int = -1) -> Tensor:
    """Sum each class's probability within each of `count` groups. Users' counts add up."""
    return probabilities.T @ functional.one_hot(groups, count).to(probabilities.dtype)


def renyi_squared(counts: Tensor) -> Tensor:
    """Return the squared maximal correlation of a table of counts, from 0 to 1.

    >>> renyi_squared(torch.tensor([[3.0, 1.0], [1.0, 3.0]]))
    tensor(0.2500)
    """
    joint = counts / counts.sum()
    classes = joint.sum(dim=1).clamp(min=SMALLEST_SHARE)
    groups = joint.sum(dim=0).clamp(min=SMALLEST_SHARE)
    independent = torch.outer(classes, groups)
    # Taking out the first singular pair, which is known, leaves the second on top.
    return torch.linalg.svdvals((joint - independent) / independent.sqrt())[0].square()


@dataclass
class Renyi(Objective):
    """The loss, plus `strength` times the squared Rényi correlation of prediction and group.

    On its own it uses the batch's counts. In a federation, the server sums the cohort's counts and
    shares the penalty's gradient there, so users descend one penalty and not one each.

    Baharlouei, Nouiehed, Beirami and Razaviyayn, "Rényi Fair Inference".

    Args:
        temperature: Divides the logits in the penalty. Below 1, it follows the decisions more
            closely than the probabilities.
    """

    strength: float = 10.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        require_between("strength", self.strength, 0)
        require_positive("temperature", self.temperature)
        self.begin()

    def begin(self, shared: Tensor | None = None) -> None:
        self._penalty_gradient = shared

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return each class's probability at this temperature."""
        return (class_scores(outputs) / self.temperature).softmax(dim=1)

    @staticmethod
    @torch.enable_grad()
    def penalty_gradient(counts: Tensor) -> Tensor:
        """Return the penalty's gradient with respect to the joint shares of class and group."""
        joint = (counts / counts.sum()).detach().requires_grad_()
        return torch.autograd.grad(renyi_squared(joint), joint)[0]

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        if batch.groups is None:
            raise InputError("Rényi fairness needs each example's group")
        outputs = model(batch.inputs)
        probabilities = self.probabilities(outputs)
        if self._penalty_gradient is None:
            penalty = renyi_squared(joint_counts(probabilities, batch.groups))
        else:
            penalty = (probabilities * self._penalty_gradient.T[batch.groups]).sum(dim=1).mean()
        return batch.loss.of_batch(outputs, batch.targets) + self.strength * penalty


def parity(predictions: ArrayLike, groups: ArrayLike) -> dict[str, float]:
    """Compare how often each class is predicted in each group, and report the worst class.

    `p_percent` is 100 times the lowest rate over the highest, and `parity_violation` their gap.

    >>> parity([1, 0, 0, 0, 1, 1, 0, 0], list("aaaabbbb"))
    {'p_percent': 50.0, 'parity_violation': 0.25}
    """
    _, classes = np.unique(predictions, return_inverse=True)
    _, members = np.unique(groups, return_inverse=True)
    counts = np.zeros((classes.max() + 1, members.max() + 1))
    np.add.at(counts, (classes, members), 1)
    rates = counts / counts.sum(axis=0)
    lowest, highest = rates.min(axis=1), rates.max(axis=1)
    return {
        "p_percent": float(100 * (lowest / highest).min()),
        "parity_violation": float((highest - lowest).max()),
    }
