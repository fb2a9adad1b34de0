"""Distributionally robust training over a Wasserstein ball, with entropic regularisation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedrobust._util.errors import require_between, require_count, require_positive
from fedrobust.errors import InputError
from fedrobust.objectives.base import Batch, Objective, eval_mode, input_gradient

DEFAULT_PENALTY = 0.002
MULTIPLIER_RATE = 0.2
SMALLEST_MULTIPLIER = 1e-8


@dataclass
class Wasserstein(Objective):
    """The worst mean loss when inputs move by `radius`, in root mean square. Labels stay.

    With `tau = epsilon + lambda * delta` and the cost `c = |z - x|^2`, its dual is the minimum over
    lambda of `lambda * radius^2 + tau * mean(log E exp((loss(z) - lambda * c) / tau))`, where z is
    Gaussian around each input x. Each call also takes a step on log lambda.

    Azizian, Iutzeler and Malick, "Regularization for Wasserstein Distributionally Robust
    Optimization".

    Args:
        epsilon: The KL penalty in the objective. The divergence of a move grows with the number of
            inputs, so by default it is 0.002 over that number.
        delta: The KL penalty in the budget.
        sigma: The Gaussian's spread in each input. By default it costs half of the budget.
        samples: Draws for each example.
    """

    radius: float = 0.1
    epsilon: float | None = None
    delta: float = 0.0
    sigma: float | None = None
    samples: int = 8

    def __post_init__(self) -> None:
        require_positive("radius", self.radius)
        require_between("epsilon", self.epsilon or 0, 0)
        require_between("delta", self.delta, 0)
        if self.epsilon == self.delta == 0:
            raise InputError("epsilon and delta cannot both be 0")
        if self.sigma is not None:
            require_positive("sigma", self.sigma)
        require_count("samples", self.samples)
        self.begin()

    def begin(self, shared: Tensor | None = None) -> None:
        # Lambda is learned as a multiple of its best value for a linear loss.
        self._log_multiple = 0.0
        self.multiplier = math.nan

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        gradients = _input_gradients(model, batch)
        linear = gradients.flatten(1).square().sum(1).mean().sqrt().item() / (2 * self.radius)
        if not math.isfinite(linear + self._log_multiple):  # the model has diverged
            return math.nan * batch.loss.of_batch(model(batch.inputs), batch.targets)
        self.multiplier = max(linear * math.exp(self._log_multiple), SMALLEST_MULTIPLIER)
        value, spent = self._estimate(model, batch, self.multiplier, gradients)
        # The dual's derivative in lambda is the part of the budget that is not spent.
        self._log_multiple += MULTIPLIER_RATE * min(spent / self.radius**2 - 1, 3)
        return value

    def dual(self, model: nn.Module, batch: Batch, multiplier: float) -> Tensor:
        """Estimate the dual at this lambda."""
        return self._estimate(model, batch, multiplier, _input_gradients(model, batch))[0]

    def _estimate(
        self, model: nn.Module, batch: Batch, multiplier: float, gradients: Tensor
    ) -> tuple[Tensor, float]:
        """Return the dual, and what the worst distribution spends of the budget.

        The draws come from the Gaussian that would be exact for a linear loss, and are reweighted.
        Draws from the reference itself would miss all the mass once tau is small.
        """
        clean, size = batch.inputs, batch.inputs[0].numel()
        variance = self.radius**2 / (2 * size) if self.sigma is None else self.sigma**2
        epsilon = DEFAULT_PENALTY / size if self.epsilon is None else self.epsilon
        tau = epsilon + multiplier * self.delta
        curvature = 2 * multiplier + tau / variance
        spread = math.sqrt(tau / curvature)
        noise = clean.new_empty(self.samples, *clean.shape).normal_(std=spread)
        with eval_mode(model, batch_norm=True):  # or the adversary would also pick dropout's masks
            outputs = model((clean + gradients / curvature + noise).flatten(0, 1))
        losses = batch.loss.each(outputs, batch.targets.repeat(self.samples)).view(len(noise), -1)

        # With the reweighting, the cost's square cancels, and no large terms are left to subtract.
        gradients, noise = gradients.flatten(1), noise.flatten(2)
        squared_norms, along = gradients.square().sum(1), torch.linalg.vecdot(noise, gradients)
        gains = losses - along - squared_norms / (2 * curvature)
        constant = size / 2 * math.log(spread**2 / variance) - math.log(self.samples)
        top = gains.detach().amax(dim=0)
        soft_maxima = top + tau * (((gains - top) / tau).logsumexp(dim=0) + constant)
        with torch.no_grad():
            costs = (squared_norms / curvature + 2 * along) / curvature
            costs = costs + torch.linalg.vecdot(noise, noise)
            divergences = (losses - multiplier * costs - soft_maxima) / tau
            weights = ((gains - top) / tau).softmax(dim=0)
            spent = (weights * (costs + self.delta * divergences)).sum(dim=0)
        return multiplier * self.radius**2 + soft_maxima.mean(), spent.mean().item()


def _input_gradients(model: nn.Module, batch: Batch) -> Tensor:
    with eval_mode(model):
        return input_gradient(lambda it: batch.loss.each(model(it), batch.targets), batch.inputs)
