"""Dropout whose masks depend on (seed, round, user, step) alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Tables = dict[Any, Tensor]


class Dropout:
    """For one forward pass of one user.

    A mask is a hash of `key`, which stands for (seed, round, user, step), and of a fixed random
    table for each `place` where dropout is applied. `strength` scales its probability.
    """

    def __init__(self, key: Tensor, strength: Tensor, tables: Tables) -> None:
        self._key, self._strength, self._tables = key, strength, tables
        self.place = 0

    def __call__(self, x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and p):
            return x
        name = self.place, x.shape
        if name not in self._tables:
            self._tables[name] = _table(*name).to(x.device)
        mixed = (self._tables[name] ^ self._key) * 0x7FEB352D
        uniform = (mixed ^ (mixed >> 15)) * 0x2C1B3C6D
        chance = p * self._strength
        factor = (uniform >= (chance - 0.5) * 2**32) / (1 - chance).clamp(min=1e-9)
        return x.mul_(factor) if inplace else x * factor.to(x.dtype)


def _table(number: int, shape: torch.Size) -> Tensor:
    """Drawn by NumPy, since vmap refuses PyTorch's generators."""
    return torch.from_numpy(
        np.random.default_rng(number).integers(2**31, size=shape, dtype=np.int32)
    )
