"""Frozen parameters that never change, such as a pretrained backbone. Copies share them."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from fedrobust.models.copying import copied


class Constant(nn.Parameter):
    """A parameter whose copies have one storage, on Ray too. Nothing may write to it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Constant":
        return memo.setdefault(id(self), Constant(self.data, requires_grad=False))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Ray keeps a NumPy array once on a machine, and its workers map that memory.
        return _constant, (self.numpy(force=True),)


def mark_as_constant(module: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        module.get_parameter(name).__class__ = Constant


def constants(module: nn.Module) -> dict[str, Constant]:
    """Return them under all their names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return {name: value for name, value in parameters if isinstance(value, Constant)}


def with_constants_on(device: torch.device, module: nn.Module) -> nn.Module:
    """Move them in place, before the module is copied, so that a card holds them once."""
    for constant in constants(module).values():
        constant.data = constant.data.to(device)
    return module


def unshared(module: nn.Module) -> nn.Module:
    """Return a module that its owner may change without harm to the others."""
    if not constants(module):
        return module
    module = copied(module)
    for parameter in module.parameters():
        if isinstance(parameter, Constant):
            parameter.data = parameter.data.clone()
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
    return module


def _constant(values: NDArray[Any]) -> Constant:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return Constant(torch.from_numpy(values), requires_grad=False)
