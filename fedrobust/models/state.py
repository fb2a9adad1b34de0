"""A module's numbers as two flat vectors, which is how they travel and are averaged."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedrobust._util.arrays import ModelState
from fedrobust.models.copying import copied

# Attributes of a layer, so that they stay with every copy.
_CHANGING, _UNSAVED_STAY = "_changing_parameters", "_unsaved_buffers_stay"


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that train, tied ones once, in the order of the flat vector."""
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return what changes in training without a gradient: buffers, and some frozen parameters."""
    found: dict[str, torch.Tensor] = dict(module.named_buffers())
    for prefix, part in module.named_modules():
        if vars(part).get(_UNSAVED_STAY):
            for name in part._non_persistent_buffers_set:
                found.pop(f"{prefix}.{name}".removeprefix("."), None)
        for name in vars(part).get(_CHANGING, ()):
            found[f"{prefix}.{name}".removeprefix(".")] = part.get_parameter(name)
    return found


def mark_as_changing(module: nn.Module, frozen_parameters: Iterable[str]) -> None:
    """Have these travel, and be averaged, as buffers are."""
    for path in frozen_parameters:
        prefix, _, name = path.rpartition(".")
        vars(module.get_submodule(prefix)).setdefault(_CHANGING, []).append(name)


def keep_unsaved_buffers_in_place(module: nn.Module) -> None:
    """A backbone's positions and masks can be larger than all that trains, and need not travel."""
    for part in module.modules():
        if part._non_persistent_buffers_set:
            vars(part)[_UNSAVED_STAY] = True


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
        flatten(buffers(module).values(), torch.float64).cpu().numpy(),
    )


def write_state(module: nn.Module, state: ModelState) -> None:
    write_vector(trainable(module).values(), torch.as_tensor(state.parameters))
    write_vector(buffers(module).values(), torch.as_tensor(state.buffers))


@torch.no_grad()
def write_vector(tensors: Collection[torch.Tensor], vector: torch.Tensor) -> None:
    for target, value in zip(tensors, unflatten(vector, tensors), strict=True):
        target.copy_(value if target.is_floating_point() else value.round())


class StateLayout:
    """Converts to and from arrays by name, as in `state_dict()` but for frozen or repeated ones."""

    def __init__(self, module: nn.Module) -> None:
        self._start = read_state(module)
        places = {}
        groups: list[Mapping[str, torch.Tensor]] = [trainable(module), buffers(module)]
        for vector, tensors in enumerate(groups):
            first = 0
            for name, tensor in tensors.items():
                span = slice(first, first + tensor.numel())
                first = span.stop
                places[name] = vector, span, tensor.shape, tensor.detach().cpu().numpy().dtype
        self._places = {name: places[name] for name in module.state_dict() if name in places}

    def named(self, state: ModelState) -> dict[str, NDArray[Any]]:
        arrays = {}
        for name, (vector, span, shape, dtype) in self._places.items():
            values = state[vector][span] if dtype.kind == "f" else state[vector][span].round()
            arrays[name] = values.astype(dtype, copy=False).reshape(shape)
        return arrays

    @np.errstate(over="ignore")
    def flat(self, arrays: Mapping[str, NDArray[Any]]) -> ModelState:
        state = ModelState._make(vector.copy() for vector in self._start)
        for name, (vector, span, _, _) in self._places.items():
            state[vector][span] = arrays[name].ravel()
        return state


def with_state(module: nn.Module, state: ModelState) -> nn.Module:
    """Return a copy with these numbers, in evaluation mode."""
    module = copied(module)
    write_state(module, state)
    module.eval()  # last, since a layer may then fold its weights together
    return module
