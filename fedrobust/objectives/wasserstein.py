"""Distributionally robust training over a Wasserstein ball, with entropic regularisation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedrobust.errors import InputError, require_between, require_count, require_positive
from fedrobust.objectives.base import Batch, Objective, probing, slope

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
        epsilon: The KL penalty in the objective.
        delta: The KL penalty in the budget.
        sigma: The Gaussian's spread in each input. By default it costs half of the budget.
        samples: Draws for each example.
    """

    radius: float = 0.1
    epsilon: float = 0.001
    delta: float = 0.0
    sigma: float | None = None
    samples: int = 8

    def __post_init__(self) -> None:
        require_positive("radius", self.radius)
        require_between("epsilon", self.epsilon, 0)
        require_between("delta", self.delta, 0)
        if not (self.epsilon or self.delta):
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
        slopes = _slopes(model, batch)
        linear = slopes.flatten(1).square().sum(1).mean().sqrt().item() / (2 * self.radius)
        self.multiplier = max(linear * math.exp(self._log_multiple), SMALLEST_MULTIPLIER)
        multiplier = slopes.new_tensor(self.multiplier, dtype=torch.float64, requires_grad=True)
        with torch.enable_grad():
            value = self.dual(model, batch, multiplier, slopes)
            (unspent,) = torch.autograd.grad(value, multiplier, retain_graph=True)
        self._log_multiple -= MULTIPLIER_RATE * (unspent / self.radius**2).clamp(-3, 1).item()
        return value.to(slopes.dtype)

    def dual(
        self, model: nn.Module, batch: Batch, multiplier: Tensor, slopes: Tensor | None = None
    ) -> Tensor:
        """Estimate the dual at this lambda, in log space and in float64.

        The draws come from the Gaussian that would be exact for a linear loss, and are reweighted.
        Draws from the reference itself would miss all the mass once tau is small.
        """
        slopes = _slopes(model, batch) if slopes is None else slopes
        clean, size = batch.inputs, batch.inputs[0].numel()
        variance = self.radius**2 / (2 * size) if self.sigma is None else self.sigma**2
        tau = self.epsilon + multiplier * self.delta
        curvature = 2 * multiplier.item() + tau.item() / variance
        spread = math.sqrt(tau.item() / curvature)
        noise = torch.randn(self.samples, *clean.shape, device=clean.device).double()
        moves = slopes / curvature + spread * noise
        costs, noises = (it.flatten(2).square().sum(2) for it in (moves, noise))
        log_ratios = (noises - costs / variance + size * math.log(spread**2 / variance)) / 2

        outputs = model((clean + moves).to(clean.dtype).flatten(0, 1))
        losses = batch.loss.each(outputs, batch.targets.repeat(self.samples)).view_as(costs)
        exponents = (losses - multiplier * costs) / tau + log_ratios
        soft_maxima = tau * (exponents.logsumexp(dim=0) - math.log(self.samples))
        return multiplier * self.radius**2 + soft_maxima.mean()


def _slopes(model: nn.Module, batch: Batch) -> Tensor:
    with probing(model):
        return slope(lambda it: batch.loss.each(model(it), batch.targets), batch.inputs)
