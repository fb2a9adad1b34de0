"""Puts stand-ins in the place of what `torch.vmap` refuses, gets wrong or runs slowly."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.vmap import attention, recurrent
from fedrobust.training.paths.vmap.dropout import Dropout

StandIns = Mapping[Callable[..., Any], Callable[..., Any]]


class Batchable(TorchFunctionMode):
    """Active during one user's forward pass. `replaced` gathers the functions that it has met."""

    def __init__(self, dropout: Dropout, others: StandIns) -> None:
        super().__init__()
        self._dropout, self._others = dropout, others
        # Each call of one of these is a new place for dropout.
        self._counted: StandIns = {
            functional.dropout: dropout,
            functional.embedding: _embedding,
            torch.lstm: partial(recurrent.lstm, dropout),
            torch.gru: partial(recurrent.gru, dropout),
        }
        self.replaced: set[Callable[..., Any]] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        stand_in = self._counted.get(func)
        if func in attention.STAND_INS and attention.drops(func, args, kwargs):
            stand_in = partial(attention.STAND_INS[func], self._dropout)
        if stand_in:
            self._dropout.place += 1
        elif not (stand_in := self._others.get(func)):
            return func(*args, **kwargs)
        self.replaced.add(func)
        return stand_in(*args, **kwargs)


def _embedding(tokens: Tensor, table: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """vmap keeps the padding's gradient out of the first user's table only."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        raise UnsupportedError("an embedding has max_norm or scale_grad_by_freq")
    vectors = functional.embedding(tokens, table)
    if padding_idx is None:
        return vectors
    return torch.where((tokens == padding_idx % len(table))[..., None], vectors.detach(), vectors)
