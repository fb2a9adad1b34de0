"""Frozen parameters that never change, such as a pretrained backbone. Copies share them."""

import warnings
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from fedrobust.models.copying import copied

MIN_BYTES_SHARED = 64 << 10


class Constant(nn.Parameter):
    """A parameter whose copies have one storage, on Ray too. Nothing may write to it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Constant":
        return memo.setdefault(id(self), Constant(self.data, requires_grad=False))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Ray keeps a NumPy array once on a machine, and its workers map that memory.
        return _constant, (self.numpy(force=True),)


def share_frozen_parameters(module: nn.Module) -> None:
    """Make them constants, if they are large enough for that to matter."""
    frozen = [it for it in module.parameters() if _is_plain_and_frozen(it)]
    if sum(it.nbytes for it in frozen) >= MIN_BYTES_SHARED:
        for parameter in frozen:
            parameter.__class__ = Constant


def checksums(module: nn.Module) -> dict[str, int]:
    """Add up each constant's bits, which shows a change without a second copy."""
    found = constants(module)
    sums = [it.detach().view(torch.int32).sum(dtype=torch.int32) for it in found.values()]
    return dict(zip(found, torch.stack(sums).tolist() if sums else [], strict=True))


def state_to_save(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the `state_dict`, without the constants if they are most of the model."""
    sizes = [(it.nbytes, isinstance(it, Constant)) for it in module.parameters()]
    is_mostly_constant = 2 * sum(size for size, it in sizes if it) > sum(size for size, _ in sizes)
    left_out = constants(module) if is_mostly_constant else {}
    return {name: value for name, value in module.state_dict().items() if name not in left_out}


def constants(module: nn.Module) -> dict[str, Constant]:
    """Return them under all their names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return {name: value for name, value in parameters if isinstance(value, Constant)}


def move_constants(module: nn.Module, device: torch.device) -> None:
    """Do this before the module is copied, and a card holds them once."""
    for constant in constants(module).values():
        constant.data = constant.data.to(device)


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


def _is_plain_and_frozen(parameter: nn.Parameter) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_plain and parameter.dtype == torch.float32 and not parameter.requires_grad


def _constant(values: NDArray[Any]) -> Constant:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return Constant(torch.from_numpy(values), requires_grad=False)
