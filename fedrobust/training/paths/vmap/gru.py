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
    return _PerUser.apply(x, start, w_ih, w_hh, b_ih, b_hh)  # type: ignore[no-untyped-call, unused-ignore]


class _PerUser(torch.autograd.Function):
    """Only there for vmap to hand over the tensors of all users."""

    @staticmethod
    def forward(*tensors: Tensor) -> Tensor:
        return _Stacked.apply(*(tensor[None] for tensor in tensors))[0]  # type: ignore[no-untyped-call, unused-ignore]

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
            return _Stacked.apply(*(it.float() for it in stacked)), 0  # type: ignore[no-untyped-call, unused-ignore]


class _Stacked(torch.autograd.Function):
    """Keeps four sums for each unit: the inputs' share of the new gate, the reset gate, the update
    gate, and the state's share of the new gate. The inputs feed the first three, and the state the
    last three.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, start: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
    ) -> Tensor:
        (users, length, examples, _), width = x.shape, start.shape[-1]
        # Biases are the weights of one more input, which is always 1.
        x = functional.pad(x.flatten(1, 2), (0, 1), value=1)
        w_x = torch.cat([w_ih.mT, b_ih[:, None]], dim=1).roll(width, 2)
        w_x = functional.pad(w_x, (0, width))
        w_x[:, -1, width:] += b_hh
        gates = (x @ w_x).unflatten(1, (length, examples))
        states = x.new_empty(users, length + 1, examples, width)
        states[:, 0] = start

        state, w_state = start, w_hh.mT
        series = gates[..., width:], gates[..., width:-width], *gates.chunk(4, -1), states[:, 1:]
        for sums, r_and_z, n, r, z, recalled, following in _by_position(*series):
            sums.baddbmm_(state, w_state)
            r_and_z.sigmoid_()
            n.addcmul_(r, recalled).tanh_()
            state = torch.lerp(n, state, z, out=following)
        ctx.save_for_backward(x, w_x, w_hh, gates, states)
        return states[:, 1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        x, w_x, w_hh, gates, states = ctx.saved_tensors
        before, width = states[:, :-1], states.shape[-1]
        # Each sum's gradient takes the place of its gate, since fresh memory is slow to touch.
        # At first, it is the gradient that a 1 at the position's state would give.
        new, reset, update, recalled = gates.chunk(4, dim=-1)
        kept = update.clone()
        aten.sigmoid_backward.grad_input(
            torch.sub(before, new, out=update), kept, grad_input=update
        )
        spare = 1 - kept
        aten.tanh_backward.grad_input(spare, new, grad_input=new)
        torch.mul(new, recalled, out=spare)
        torch.mul(new, reset, out=recalled)
        aten.sigmoid_backward.grad_input(spare, reset, grad_input=reset)

        carried = torch.zeros_like(states[:, 0])
        series = gradients[0], gates.unflatten(-1, (4, width)), gates[..., width:], kept
        for arriving, errors, state_errors, z in _by_position(*series)[::-1]:
            errors.mul_(carried.add_(arriving)[:, :, None])
            carried.mul_(z).baddbmm_(state_errors, w_hh)

        errors = gates.flatten(1, 2)
        of_x = (w_x[:, :-1, :-width] @ errors[..., :-width].mT).mT.unflatten(1, gates.shape[1:3])
        of_w_x = x.mT @ errors
        of_w_hh = (before.flatten(1, 2).mT @ errors[..., width:]).mT
        of_ih = of_w_x[..., :-width].roll(-width, 2)
        return of_x, carried, of_ih[:, :-1].mT, of_w_hh, of_ih[:, -1], of_w_x[:, -1, width:]


def _by_position(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind(1) for tensor in tensors), strict=True))
