"""The one description of a local step, which every training path follows."""

from typing import NamedTuple

import torch

Tensors = list[torch.Tensor]


class LocalStep(NamedTuple):
    """`torch.optim.SGD`, on a gradient that is first clipped and then gains the proximal term."""

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    clip_norm: float = 0.0

    @property
    def is_plain(self) -> bool:
        return not (self.momentum or self.weight_decay or self.proximal_mu or self.clip_norm)

    def finish(
        self, parameters: Tensors, descents: Tensors, starts: Tensors, velocities: Tensors
    ) -> None:
        """Move the parameters, given `lr * gradient`. All but `starts` have a row per user."""
        torch._foreach_sub_(parameters, self.direction(parameters, descents, starts, velocities))

    def direction(
        self, parameters: Tensors, descents: Tensors, starts: Tensors, velocities: Tensors
    ) -> Tensors:
        """Return what `finish` subtracts. This changes `descents` and `velocities`."""
        if self.clip_norm:
            squares = (part.reshape(len(part), -1).square().sum(1) for part in descents)
            norms = torch.stack(list(squares)).sum(0).sqrt()
            factors = (self.lr * self.clip_norm / norms).clamp(max=1)
            for part in descents:
                part.mul_(factors.view(-1, *[1] * (part.ndim - 1)))
        if pull := self.weight_decay + self.proximal_mu:
            torch._foreach_add_(descents, parameters, alpha=self.lr * pull)
        if self.proximal_mu:
            torch._foreach_sub_(descents, starts, alpha=self.lr * self.proximal_mu)
        if self.momentum:
            torch._foreach_mul_(velocities, self.momentum)
            torch._foreach_add_(velocities, descents)
        return velocities if self.momentum else descents
