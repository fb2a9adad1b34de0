"""BatchNorm's running statistics, as a row of numbers that each user has of their own."""

import torch
from torch import Tensor, nn

from fedrobust.models.state import buffers, flatten, unflatten
from fedrobust.training.paths.base import BatchNorm

NAMES = ("running_mean", "running_var", "num_batches_tracked")


class RunningStatistics:
    """Lays out the buffers of a module's BatchNorm layers as one float64 vector."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        named = {
            f"{prefix}.".removeprefix("."): part
            for prefix, part in module.named_modules()
            if isinstance(part, BatchNorm) and part.track_running_stats
        }
        self.layers = list(named.values())
        self.counters = [f"{prefix}num_batches_tracked" for prefix in named]
        names, everything = [prefix + name for prefix in named for name in NAMES], buffers(module)
        self.tensors = [everything[name] for name in names]
        self._buffer_count = sum(buffer.numel() for buffer in everything.values())
        numbered = unflatten(torch.arange(self._buffer_count), everything.values())
        places = dict(zip(everything, numbered, strict=True))
        self._positions = flatten((places[name] for name in names), torch.int64).to(device)
        kinds = (torch.full(it.shape, not it.is_floating_point()) for it in self.tensors)
        self._is_counter = flatten(kinds, torch.bool).to(device)

    def zeros(self, users: int) -> Tensor:
        return self._positions.new_zeros(users, len(self._positions), dtype=torch.float64)

    def among(self, all_buffers: Tensor) -> Tensor:
        return all_buffers[..., self._positions]

    def as_held(self, sent: Tensor) -> Tensor:
        """Round the server's averages, in which a counter may be fractional, as a module would."""
        return torch.where(self._is_counter, sent.round(), sent.float())

    def as_all_buffers(self, changes: Tensor) -> Tensor:
        """Undo `among` along the last axis, with no change for the other buffers."""
        spread = changes.new_zeros(*changes.shape[:-1], self._buffer_count)
        return spread.index_copy_(-1, self._positions, changes)
