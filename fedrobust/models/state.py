"""A module's numbers as two flat vectors, which is how they travel and are averaged."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn


class ModelState(NamedTuple):
    """Trainable parameters, and buffers such as BatchNorm's statistics and counter."""

    parameters: NDArray[np.float32]
    buffers: NDArray[np.float64]


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that train, tied ones once, in the order of the flat vector."""
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def flatten(tensors: Iterable[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    parts = [tensor.detach().reshape(-1).to(dtype) for tensor in tensors]
    return torch.cat(parts) if parts else torch.empty(0, dtype=dtype)


def unflatten(vectors: torch.Tensor, like: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Cut the last axis into views with the shapes of `like`."""
    shapes = [tensor.shape for tensor in like]
    parts = vectors.split([shape.numel() for shape in shapes], dim=-1) if shapes else []
    return [
        part.view(vectors.shape[:-1] + shape) for part, shape in zip(parts, shapes, strict=True)
    ]


def read_state(module: nn.Module) -> ModelState:
    return ModelState(
        flatten(trainable(module).values(), torch.float32).cpu().numpy(),
        flatten(module.buffers(), torch.float64).cpu().numpy(),
    )


@torch.no_grad()
def write_state(module: nn.Module, state: ModelState) -> None:
    groups: list[list[torch.Tensor]] = [list(trainable(module).values()), list(module.buffers())]
    for targets, vector in zip(groups, state, strict=True):
        for target, value in zip(
            targets, unflatten(torch.from_numpy(vector), targets), strict=True
        ):
            target.copy_(value if target.is_floating_point() else value.round())
