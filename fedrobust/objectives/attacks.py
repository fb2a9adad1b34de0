"""Attacks that change each input by at most `epsilon`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedrobust._util.errors import require_count, require_positive
from fedrobust.minmax import project_box
from fedrobust.objectives.base import Batch, eval_mode, input_gradient


@dataclass
class Pgd:
    """Projected sign ascent on the loss: once from the clean input, and again for each restart.

    Restarts begin at random. By default, the steps together cover 2.5 times `epsilon`.
    """

    epsilon: float = 0.3
    steps: int = 40
    step_size: float | None = None
    restarts: int = 0

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_count("steps", self.steps)
        require_positive("step_size", self.size)
        require_count("restarts", self.restarts, least=0)

    @property
    def size(self) -> float:
        """The step size in use."""
        return 2.5 * self.epsilon / self.steps if self.step_size is None else self.step_size

    def ascend(
        self, score: Callable[[Tensor], Tensor], clean: Tensor, pixels: bool, noise: float = 0.0
    ) -> Tensor:
        """Raise each example's score by signed steps, from a start up to `noise` away."""
        low, high = clean - self.epsilon, clean + self.epsilon
        if pixels:
            low, high = project_box(low, 0, 1), project_box(high, 0, 1)
        inputs = clean
        if noise:
            inputs = project_box(clean + noise * (2 * torch.rand_like(clean) - 1), low, high)
        for _ in range(self.steps):
            direction = input_gradient(score, inputs).sign()
            inputs = project_box(inputs + self.size * direction, low, high)
        return inputs

    def perturbed(self, model: nn.Module, batch: Batch, at_random: bool = False) -> Tensor:
        """Return the batch's inputs after one attack."""

        def losses(inputs: Tensor) -> Tensor:
            outputs = model(inputs)
            if outputs[0].numel() == 1 and not batch.targets.is_floating_point():
                # The same direction as the loss, whose gradient rounds to zero when confident.
                return outputs.flatten() * (1 - 2 * batch.targets)
            return batch.loss.each(outputs, batch.targets)

        with eval_mode(model):
            return self.ascend(losses, batch.inputs, batch.pixels, self.epsilon if at_random else 0)

    def errors(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each example's worst error, over the clean input and every try."""
        tries = (self.perturbed(model, batch, number > 0) for number in range(1 + self.restarts))
        with eval_mode(model), torch.no_grad():
            errors = [batch.loss.errors(model(it), batch.targets) for it in (batch.inputs, *tries)]
        return torch.stack(errors).amax(dim=0)


class Fgsm(Pgd):
    """The fast gradient sign method: one step of the whole `epsilon`."""

    def __init__(self, epsilon: float = 0.3) -> None:
        super().__init__(epsilon, steps=1, step_size=epsilon)
