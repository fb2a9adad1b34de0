"""A module as a function of many users' parameters and batches, and that function's gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedrobust.models.loss import Loss
from fedrobust.models.state import trainable, unflatten
from fedrobust.models.tasks import overrides
from fedrobust.training.paths.statistics import RunningStatistics
from fedrobust.training.paths.vmap.dropout import Dropout, Tables
from fedrobust.training.paths.vmap.norms import BatchNorms
from fedrobust.training.paths.vmap.ops import Batchable, StandIns


class Batches(NamedTuple):
    """One batch for each user.

    Attributes:
        rates: The examples' factors in the step, which are 0 for padding.
        keys: What each user's dropout masks are drawn from.
        strength: One number for all, which scales the probabilities of dropout.
    """

    inputs: Tensor
    targets: Tensor
    rates: Tensor
    keys: Tensor
    strength: Tensor


class StackedModel:
    """Each user has a row of parameters and a row of running statistics. Nothing changes them here.

    Args:
        stand_ins: Replacements beyond those that vmap cannot do without.
        filters_last: Store a convolution's weights as (height, width, inputs, outputs).
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        device: torch.device,
        stand_ins: StandIns,
        filters_last: bool,
    ) -> None:
        self.module, self._loss, self._stand_ins = module, loss, stand_ins
        self._loss_reads_inputs = bool(loss.task and overrides(loss.task, "loss"))
        self.statistics = RunningStatistics(module, device)
        # Stand-ins cost time at every operation, so they stay off for a model that has met none.
        self.needs_stand_ins = True
        self.replaced: set[Any] = set()
        self._tables: Tables = {}
        self._template = list(trainable(module).values())
        self._axes = [_stored_axes(it.ndim, filters_last) for it in self._template]
        self.size = sum(parameter.numel() for parameter in self._template)
        # Ties are resolved here: functional_call's own way breaks a submodule that is used twice.
        indices = {id(parameter): index for index, parameter in enumerate(self._template)}
        self._places = {
            name: indices[id(parameter)]
            for prefix, part in module.named_modules()
            for name, parameter in part.named_parameters(
                prefix, recurse=False, remove_duplicate=False
            )
            if parameter.requires_grad
        }
        self._stored = [
            it.detach().permute(axes) for it, axes in zip(self._template, self._axes, strict=True)
        ]
        for part in module.modules():
            if isinstance(part, nn.RNNBase):
                # On a GPU it asks each new set of weights for an address, and vmap's have none.
                vars(part)["flatten_parameters"] = _do_nothing

    def pack(self, flat: Tensor) -> Tensor:
        parts = unflatten(flat.reshape(-1, self.size), self._template)
        return self.rows(parts).float().view(flat.shape)

    def unpack(self, row: Tensor) -> Tensor:
        views = self.views(row.view(-1, row.shape[-1]))
        return torch.cat([view.reshape(*row.shape[:-1], -1) for view in views], dim=-1)

    def views(self, rows: Tensor) -> list[Tensor]:
        """Return each parameter in its usual shape, after an axis of users."""
        return [
            part.movedim(tuple(range(1, part.ndim)), tuple(axis + 1 for axis in axes))
            for part, axes in zip(unflatten(rows, self._stored), self._axes, strict=True)
        ]

    def rows(self, parts: list[Tensor]) -> Tensor:
        """Undo `views`."""
        stored = (
            part.permute(0, *(axis + 1 for axis in axes)).reshape(len(part), -1)
            for part, axes in zip(parts, self._axes, strict=True)
        )
        return torch.cat(list(stored), dim=1)

    def descents(
        self, parameters: list[Tensor], statistics: Tensor, batches: Batches, precision: str
    ) -> tuple[list[Tensor], Tensor]:
        """Return the learning rate times each user's gradient, and their new running statistics."""
        leaves, real = [it.detach().requires_grad_() for it in parameters], batches.rates != 0
        if not self.module.training:
            self.module.train()
        # A model may change its inputs in place.
        inputs = batches.inputs.clone() if self._loss_reads_inputs else batches.inputs
        half = torch.autocast(real.device.type, torch.bfloat16, precision == "bf16", False)
        with half, sdpa_kernel(SDPBackend.MATH):  # vmap has no fused attention
            if self.needs_stand_ins:
                outputs, statistics = torch.vmap(self.forward)(
                    leaves, statistics, inputs, real, batches.keys, strength=batches.strength
                )
            else:
                outputs = torch.vmap(self._call)(leaves, inputs)
        flat = (it.flatten(0, 1) for it in (outputs.float(), batches.targets, batches.inputs))
        sums, counts = (it.view_as(real) for it in self._loss.sums(*flat))
        # The rates divide by the number of examples, and a batch's loss by the total of the counts.
        total = (counts * real).sum(dim=1, keepdim=True)
        factors = batches.rates * (real.sum(dim=1, keepdim=True) / total.where(total > 0, 1))
        return list(torch.autograd.grad(sums, leaves, factors, materialize_grads=True)), statistics

    def forward(
        self,
        parameters: list[Tensor],
        statistics: Tensor,
        inputs: Tensor,
        real: Tensor,
        key: Tensor,
        strength: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return one user's outputs and new running statistics."""
        norms = BatchNorms(self.statistics, statistics, real)
        dropout = Dropout(key, strength, self._tables)
        with Batchable(dropout, {functional.batch_norm: norms, **self._stand_ins}) as stand_ins:
            outputs = self._call(parameters, inputs)
        self.replaced |= stand_ins.replaced
        return outputs, norms.values() if self.statistics.layers else statistics

    def _call(self, parameters: list[Tensor], inputs: Tensor) -> Tensor:
        named: dict[str, Any] = {name: parameters[index] for name, index in self._places.items()}
        named |= dict.fromkeys(self.statistics.counters)  # the stand-in counts for each user
        return functional_call(self.module, named, inputs, tie_weights=False)


def _stored_axes(dimensions: int, filters_last: bool) -> tuple[int, ...]:
    """Keep weights in the order in which their gradient arrives."""
    if dimensions == 4 and filters_last:
        return 2, 3, 1, 0
    return (1, 0) if dimensions == 2 else tuple(range(dimensions))


def _do_nothing() -> None:
    pass
