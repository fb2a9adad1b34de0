"""A GRU layer for many users, with its own backward pass.

Autograd would record a dozen small operations for every position, and add up the weights' gradient
position by position. Here a position costs five operations forwards and four backwards, and each
weight's gradient is one matrix product. Axes are (user, position, example, feature).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def gru_layer(x: Tensor, start: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Tensor) -> Tensor:
    """Return one user's state at each position. This must run under vmap."""
    b_ih, b_hh = biases or [torch.zeros(len(w_hh), device=x.device)] * 2
    return _PerUser.apply(x, start, w_ih, w_hh, b_ih, b_hh)


class _PerUser(torch.autograd.Function):
    """Only there for vmap to hand over the tensors of all users."""

    @staticmethod
    def forward(*tensors: Tensor) -> Tensor:
        return _Stacked.apply(*(tensor[None] for tensor in tensors))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *tensors: Tensor) -> tuple[Tensor, int]:
        stacked = (
            it.expand(info.batch_size, *it.shape) if axis is None else it.movedim(axis, 0)
            for it, axis in zip(tensors, axes, strict=True)
        )
        with torch.autocast(tensors[0].device.type, enabled=False):
            return _Stacked.apply(*(it.float() for it in stacked)), 0


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, start: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
    ) -> Tensor:
        (users, length, examples, _), width = x.shape, start.shape[-1]
        x, split = x.flatten(1, 2), 2 * width
        # The inputs' share of the new gate is kept apart, since the reset gate does not scale it.
        new = torch.baddbmm(b_ih[:, None, split:], x, w_ih[:, split:].mT)
        biases = b_hh + functional.pad(b_ih[:, :split], (0, width))
        gates = torch.baddbmm(biases[:, None], x, functional.pad(w_ih[:, :split].mT, (0, width)))
        new, gates = (it.unflatten(1, (length, examples)) for it in (new, gates))
        reset, update, recalled = gates.chunk(3, dim=-1)
        states = x.new_empty(users, length + 1, examples, width)
        states[:, 0] = start

        series = gates, gates[..., :split], reset, update, recalled, new, states[:, 1:]
        state, weights = start, w_hh.mT
        for sums, r_and_z, r, z, hidden_n, n, following in _by_position(*series):
            sums.baddbmm_(state, weights)
            r_and_z.sigmoid_()
            n.addcmul_(r, hidden_n).tanh_()
            state = torch.lerp(n, state, z, out=following)
        ctx.save_for_backward(x, w_ih, w_hh, gates, new, states)
        return states[:, 1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        x, w_ih, w_hh, gates, new, states = ctx.saved_tensors
        (reset, update, recalled), before = gates.chunk(3, dim=-1), states[:, :-1]
        width = new.shape[-1]
        # At first, what a gradient of 1 at a position's state gives its gates' sums. The order is
        # (the inputs' new, reset, update, the state's new), so each weight has three in a row.
        errors = new.new_empty(*new.shape[:-1], 4, width)
        of_new, of_reset, of_update, of_recalled = errors.unbind(-2)
        torch.sub(before, new, out=of_update)
        aten.sigmoid_backward.grad_input(of_update, update, grad_input=of_update)
        torch.sub(update.new_ones(()), update, out=of_new)
        aten.tanh_backward.grad_input(of_new, new, grad_input=of_new)
        torch.mul(of_new, recalled, out=of_reset)
        aten.sigmoid_backward.grad_input(of_reset, reset, grad_input=of_reset)
        torch.mul(of_new, reset, out=of_recalled)
        of_inputs, of_state = errors.flatten(-2)[..., :-width], errors.flatten(-2)[..., width:]

        carried = torch.zeros_like(states[:, 0])
        series = gradients[0], errors, of_state, update
        for arriving, error, state_error, z in _by_position(*series)[::-1]:
            error.mul_(carried.add_(arriving)[:, :, None])
            carried.mul_(z).baddbmm_(state_error, w_hh)

        totals = errors.sum(dim=(1, 2)).flatten(1)
        x_gradient = (of_inputs.flatten(1, 2) @ w_ih.roll(width, 1)).unflatten(1, new.shape[1:3])
        w_ih_gradient = (x.mT @ of_inputs.flatten(1, 2)).roll(-width, 2).mT
        w_hh_gradient = (before.flatten(1, 2).mT @ of_state.flatten(1, 2)).mT
        b_ih_gradient, b_hh_gradient = totals[:, :-width].roll(-width, 1), totals[:, width:]
        return x_gradient, carried, w_ih_gradient, w_hh_gradient, b_ih_gradient, b_hh_gradient


def _by_position(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind(1) for tensor in tensors), strict=True))
