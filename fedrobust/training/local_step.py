"""The one description of a local step, which every training path follows."""

import math
from typing import NamedTuple

import torch

from fedrobust.models.state import unflatten

Tensors = list[torch.Tensor]
# What the optimiser keeps between steps: for each parameter, tensors with a row per user.
Memory = list[Tensors]

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class LocalStep(NamedTuple):
    """PyTorch's SGD, Adam or AdamW, on a gradient that is clipped and gains the proximal term.

    A user's memory starts from zero in each round. If it `is_corrected`, each user's gradient also
    gains their correction.
    """

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    clip_norm: float = 0.0
    optimizer: str = "sgd"
    is_corrected: bool = False

    @property
    def is_plain(self) -> bool:
        return self == LocalStep(self.lr)

    @property
    def is_additive(self) -> bool:
        """Whether it is a plain step followed by `add_penalties`."""
        return self.optimizer == "sgd" and not (self.momentum or self.clip_norm)

    def init(self, parameters: Tensors) -> Memory:
        """Return zeros: SGD's velocity, or Adam's two moments and its count of steps.

        Last comes the place for the correction, if there is one, which the path fills.
        """
        memory = [[torch.zeros_like(it)] if self.momentum else [] for it in parameters]
        for kept, it in zip(memory, parameters, strict=True):
            if self.optimizer != "sgd":
                kept += torch.zeros_like(it), torch.zeros_like(it), it.new_zeros(_one_per_user(it))
            if self.is_corrected:
                kept.append(torch.zeros_like(it))
        return memory

    def finish(
        self, parameters: Tensors, descents: Tensors, starts: Tensors, memory: Memory
    ) -> None:
        """Move the parameters, given `lr * gradient`. All but `starts` have a row per user."""
        torch._foreach_sub_(parameters, self.direction(parameters, descents, starts, memory))

    def direction(
        self, parameters: Tensors, descents: Tensors, starts: Tensors, memory: Memory
    ) -> Tensors:
        """Return what `finish` subtracts. This changes `descents` and `memory`."""
        if self.clip_norm:
            squares = (part.reshape(len(part), -1).square().sum(1) for part in descents)
            norms = torch.stack(list(squares)).sum(0).sqrt()
            factors = (self.lr * self.clip_norm / norms).clamp(max=1)
            for part in descents:
                part.mul_(factors.view(_one_per_user(part)))
        self.add_penalties(descents, self.lr, parameters, starts, memory)
        if self.optimizer != "sgd":
            descents = self._adam(descents, memory)
        elif self.momentum:
            velocities = [kept[0] for kept in memory]
            torch._foreach_mul_(velocities, self.momentum)
            torch._foreach_add_(velocities, descents)
            return velocities
        if self.optimizer == "adamw" and self.weight_decay:
            torch._foreach_add_(descents, parameters, alpha=self.lr * self.weight_decay)
        return descents

    def add_penalties(
        self, totals: Tensors, rate: float, parameters: Tensors, starts: Tensors, memory: Memory
    ) -> None:
        """Add `rate` times what the gradient gains from decay, the proximal term and correction."""
        if self.weight_decay and self.optimizer != "adamw":
            torch._foreach_add_(totals, parameters, alpha=rate * self.weight_decay)
        if self.proximal_mu:
            # The difference first: Adam would magnify rounding on a weight that has not moved.
            distances = torch._foreach_sub(parameters, starts)
            torch._foreach_add_(totals, distances, alpha=rate * self.proximal_mu)
        if self.is_corrected:
            torch._foreach_add_(totals, [kept[-1] for kept in memory], alpha=rate)

    def _adam(self, descents: Tensors, memory: Memory) -> Tensors:
        means, squares, steps = ([kept[index] for kept in memory] for index in range(3))
        gradients = list(torch._foreach_div(descents, self.lr))
        torch._foreach_add_(steps, 1)
        torch._foreach_lerp_(means, gradients, 1 - BETA1)
        torch._foreach_mul_(squares, BETA2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - BETA2)
        spreads = torch._foreach_div(squares, _corrections(BETA2, steps))
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, EPSILON)
        torch._foreach_mul_(spreads, torch._foreach_div(_corrections(BETA1, steps), self.lr))
        return list(torch._foreach_div(means, spreads))


def forget(memory: Memory) -> None:
    """Make it ready for another user."""
    if tensors := [tensor for part in memory for tensor in part]:
        torch._foreach_zero_(tensors)


def set_correction(memory: Memory, flat: torch.Tensor) -> None:
    """Give one user's memory their correction, which is in the order of the flat parameters."""
    places = [kept[-1] for kept in memory]
    torch._foreach_copy_(places, unflatten(flat, places))


def _one_per_user(parameter: torch.Tensor) -> tuple[int, ...]:
    return len(parameter), *[1] * (parameter.ndim - 1)


def _corrections(beta: float, steps: Tensors) -> Tensors:
    """Return `1 - beta ** steps`, which float32 would round badly if it were written so."""
    return list(torch._foreach_neg(torch._foreach_expm1(torch._foreach_mul(steps, math.log(beta)))))
