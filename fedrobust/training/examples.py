"""A federation's examples, resident on the device that trains on them."""

import warnings

import torch

from fedrobust.data.federation import Federation
from fedrobust.data.scaling import Scaling


class Examples:
    """Keeps features as stored, and scales them batch by batch."""

    def __init__(self, federation: Federation, device: torch.device) -> None:
        self.device = device
        self.shape = federation.example_shape
        with warnings.catch_warnings():
            # Ray shares the arrays read-only among workers, and nothing here writes to them.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self.features = torch.from_numpy(federation.features).to(device)
            self.labels = torch.from_numpy(federation.labels).to(device)
        self.factor = torch.ones(self.shape, device=device)
        self.offset = torch.zeros(self.shape, device=device)

    def rescale(self, scaling: Scaling) -> None:
        # In place, because CUDA graphs hold these addresses.
        self.factor.copy_(torch.from_numpy(scaling.factor))
        self.offset.copy_(torch.from_numpy(scaling.offset))

    def inputs(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        raw = self.features.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return torch.addcmul(self.offset, raw, self.factor, out=out)
