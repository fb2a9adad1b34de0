"""Stand-ins for `torch.lstm` and `torch.gru`, which vmap cannot run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.vmap.dropout import Dropout
from fedrobust.training.paths.vmap.gru import gru_layer

# From (inputs, first state, weights, direction) to the outputs and the last state.
_Layer = Callable[[Tensor, list[Tensor], list[Tensor], int], tuple[Tensor, Tensor]]


class _Options(NamedTuple):
    biased: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool


def lstm(dropout: Dropout, x: Tensor, start: Any, *rest: Any) -> tuple[Tensor, ...]:
    if torch.is_tensor(start) or start[0].shape != start[1].shape:
        raise UnsupportedError("an LSTM has projections, or gets packed sequences")
    return _stack(_lstm_layer, dropout, x, list(start), rest[0], _Options(*rest[1:]))


def gru(dropout: Dropout, x: Tensor, start: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if torch.is_tensor(rest[0]):
        raise UnsupportedError("a GRU gets packed sequences")
    return _stack(_gru_layer, dropout, x, [start], rest[0], _Options(*rest[1:]))


def _stack(
    layer: _Layer,
    dropout: Dropout,
    x: Tensor,
    starts: list[Tensor],
    weights: list[Tensor],
    options: _Options,
) -> tuple[Tensor, ...]:
    x = x.transpose(0, 1) if options.batch_first else x
    count = 4 if options.biased else 2
    ends: list[Tensor] = []
    for depth in range(options.layers):
        dropout.place += 1
        x = dropout(x, options.dropout, options.training and depth > 0)
        directions = []
        for direction in (1, -1) if options.bidirectional else (1,):
            index = len(ends)
            own = weights[count * index : count * (index + 1)]
            outputs, end = layer(x, [start[index] for start in starts], own, direction)
            directions.append(outputs)
            ends.append(end)
        x = torch.cat(directions, dim=-1) if options.bidirectional else directions[0]
    # Contiguous, or a linear layer after it would take each example apart.
    x = (x.transpose(0, 1) if options.batch_first else x).contiguous()
    return x, *torch.stack(ends, dim=1)


def _lstm_layer(
    x: Tensor, start: list[Tensor], weights: list[Tensor], direction: int
) -> tuple[Tensor, Tensor]:
    (hidden, cell), (w_ih, w_hh, *biases), outputs = start, weights, []
    for step in (x @ w_ih.mT + sum(biases)).unbind()[::direction]:
        i, f, g, o = (step + hidden @ w_hh.mT).chunk(4, dim=-1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs[::direction]), torch.stack([hidden, cell])


def _gru_layer(
    x: Tensor, start: list[Tensor], weights: list[Tensor], direction: int
) -> tuple[Tensor, Tensor]:
    states = gru_layer(x if direction == 1 else x.flip(0), *start, *weights)
    return states if direction == 1 else states.flip(0), states[-1:]
