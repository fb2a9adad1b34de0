"""BatchNorm and GroupNorm in plain arithmetic, which can leave padding out and which fuses.

Both moments are taken in one pass, in float32, and about one of the values themselves. About zero,
a mean that is large beside the spread would cancel all digits of the variance.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedrobust.models.state import unflatten
from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.statistics import NAMES, RunningStatistics


class BatchNorms:
    """Stands in for `batch_norm` during one forward pass of one user.

    Args:
        values: The user's running statistics before the pass.
        real: Which examples of the batch are no padding. With none, the statistics stay.
    """

    def __init__(self, layout: RunningStatistics, values: Tensor, real: Tensor) -> None:
        parts = iter(unflatten(values, layout.tensors))
        self._layers = {id(layer.running_mean): layer for layer in layout.layers}
        self._running = {key: [next(parts) for _ in NAMES] for key in self._layers}
        self._real = real

    def values(self) -> Tensor:
        """Return the running statistics after the pass."""
        return torch.cat([part.reshape(-1) for parts in self._running.values() for part in parts])

    def __call__(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        is_a_layers = id(running_mean) in self._layers
        if not (is_a_layers or training):
            return functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
        if not is_a_layers or (training and len(x) % len(self._real)):
            raise UnsupportedError("padding would enter BatchNorm's statistics")
        running = self._running[id(running_mean)]
        old_mean, old_variance, batches = running
        if not training:
            return _normalised(x, old_mean.float(), old_variance.float(), weight, bias, eps)

        real = self._real[:, None].expand(-1, len(x) // len(self._real)).flatten()
        examples = real.sum()
        shares = real[:, None] / examples.clamp(min=1)
        pivot = _first_values(x)[0]
        first, second = ((moment * shares).sum(dim=0) for moment in _moments(x, pivot))
        mean, variance = pivot + first, (second - first.square()).clamp(min=0)

        # A single value has no variance, so that step uses the running statistics, as the loop's.
        count = examples * x.shape[2:].numel()
        has_variance = count > 1
        batches = batches + has_variance
        is_cumulative = self._layers[id(running_mean)].momentum is None
        rate = (
            has_variance / batches.clamp(min=1)
            if is_cumulative
            else has_variance.double() * momentum
        )
        unbiased = variance.detach() * (count / (count - 1).clamp(min=1))
        running[:] = (
            old_mean + rate * (mean.detach() - old_mean),
            old_variance + rate * (unbiased - old_variance),
            batches,
        )
        mean = torch.where(has_variance, mean, old_mean.float())
        variance = torch.where(has_variance, variance, old_variance.float())
        return _normalised(x, mean, variance, weight, bias, eps)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    def grouped(values: Tensor) -> Tensor:
        return values.unflatten(1, (num_groups, -1))

    def for_each_channel(values: Tensor) -> Tensor:
        return values[..., None].expand(-1, -1, x.shape[1] // num_groups).flatten(1)

    pivot = for_each_channel(grouped(_first_values(x))[..., 0])
    first, second = (for_each_channel(grouped(it).mean(dim=2)) for it in _moments(x, pivot))
    return _normalised(x, pivot + first, (second - first.square()).clamp(min=0), weight, bias, eps)


def _first_values(x: Tensor) -> Tensor:
    """Return one value for each example and channel."""
    corner: list[Any] = [0] * (x.ndim - 2)
    return x.detach()[:, :, *corner].float()


def _moments(x: Tensor, pivot: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the mean square of `x - pivot`, for each example and channel."""
    shifted, positions = x.float() - _spread(pivot, x), tuple(range(2, x.ndim))
    if not positions:
        return shifted, shifted.square()
    return shifted.mean(positions), shifted.square().mean(positions)


def _normalised(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    gain = (variance + eps).rsqrt()
    result = (x.float() - _spread(mean, x)) * _spread(gain if weight is None else gain * weight, x)
    return (result if bias is None else result + _spread(bias, x)).to(x.dtype)


def _spread(values: Tensor, x: Tensor) -> Tensor:
    """Add an axis for each of `x`'s after the channels."""
    return values[..., *[None] * (x.ndim - 2)]
