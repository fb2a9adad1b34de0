"""Stand-ins for what `torch.vmap` refuses or gets wrong: dropout, LSTMs and padded embeddings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedrobust.training.paths.base import UnsupportedError


class Batchable(TorchFunctionMode):
    """Active during one user's forward pass.

    Dropout's masks are a hash of `key`, which stands for (seed, round, user, step), and of a fixed
    random table for each place where dropout is applied. `strength` scales its probability.
    """

    def __init__(self, key: Tensor, strength: Tensor, tables: dict[Any, Tensor]) -> None:
        super().__init__()
        self._key, self._strength, self._tables = key, strength, tables
        self.replaced = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        stand_in: Any = None
        if func is functional.dropout:
            stand_in = self._dropout
        elif func is functional.embedding:
            stand_in = _embedding
        elif func is torch.lstm and _is_plain_lstm(*args):
            stand_in = self._lstm
        if stand_in:
            self.replaced += 1
        return (stand_in or func)(*args, **kwargs or {})

    def _dropout(self, x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and p):
            return x
        place = self.replaced, x.shape
        if place not in self._tables:
            self._tables[place] = _table(*place).to(x.device)
        mixed = (self._tables[place] ^ self._key) * 0x7FEB352D
        uniform = (mixed ^ (mixed >> 15)) * 0x2C1B3C6D
        chance = p * self._strength
        factor = (uniform >= (chance - 0.5) * 2**32) / (1 - chance).clamp(min=1e-9)
        return x.mul_(factor) if inplace else x * factor.to(x.dtype)

    def _lstm(
        self,
        x: Tensor,
        start: tuple[Tensor, Tensor],
        weights: list[Tensor],
        biased: bool,
        layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        count = 4 if biased else 2
        ends: list[Tensor] = []
        for layer in range(layers):
            self.replaced += 1
            x = self._dropout(x, dropout, training and layer > 0)
            directions = []
            for direction in (1, -1) if bidirectional else (1,):
                index = len(ends)
                w_ih, w_hh, *biases = weights[count * index : count * (index + 1)]
                hidden, cell, outputs = start[0][index], start[1][index], []
                steps = (x @ w_ih.mT + sum(biases)).unbind()
                for step in steps[::direction]:
                    i, f, g, o = (step + hidden @ w_hh.mT).chunk(4, dim=-1)
                    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
                    hidden = o.sigmoid() * cell.tanh()
                    outputs.append(hidden)
                directions.append(torch.stack(outputs[::direction]))
                ends.append(torch.stack([hidden, cell]))
            x = torch.cat(directions, dim=-1)
        hiddens, cells = torch.stack(ends, dim=1)
        return x.transpose(0, 1) if batch_first else x, hiddens, cells


def _embedding(tokens: Tensor, table: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """vmap keeps the padding's gradient out of the first user's table only."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        raise UnsupportedError("an embedding has max_norm or scale_grad_by_freq")
    vectors = functional.embedding(tokens, table)
    if padding_idx is None:
        return vectors
    return torch.where((tokens == padding_idx % len(table))[..., None], vectors.detach(), vectors)


def _is_plain_lstm(_: Tensor, start: Any, *rest: Any) -> bool:
    """Packed sequences and projections are left to the loop."""
    return not torch.is_tensor(start) and start[0].shape == start[1].shape


def _table(number: int, shape: torch.Size) -> Tensor:
    """Drawn by NumPy, since vmap refuses PyTorch's generators."""
    return torch.from_numpy(
        np.random.default_rng(number).integers(2**31, size=shape, dtype=np.int32)
    )
