"""A federation's examples, resident on the device that trains on them."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fedrobust.data.federation import Federation
from fedrobust.data.scaling import ARRAY, NONE, PIXELS, Scaling
from fedrobust.models.loss import Loss, with_batch_axis
from fedrobust.models.loss_checks import MAX_CLASSES_PROBED as MAX_CLASSES_PROBED
from fedrobust.objectives.base import Batch


def torch_device(on_gpu: bool) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class _Exposed(nn.Module):
    def __init__(self, module: nn.Module, units: "_Units | None") -> None:
        super().__init__()
        self.module, self._units = module, units

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if units := self._units:
            inputs = torch.addcmul(units.offset, inputs, units.factor, value=units.scale)
        return with_batch_axis(self.module(inputs), len(inputs))


class _Units(NamedTuple):
    """A model's inputs are `offset + scale * factor` times what an objective measures."""

    factor: torch.Tensor
    offset: torch.Tensor
    scale: int


class Examples:
    """Keeps features as stored, and scales them batch by batch. Tokens are not scaled."""

    def __init__(
        self,
        federation: Federation,
        device: torch.device,
        tokens: bool = False,
        scaling: str = NONE,
    ) -> None:
        self.device, self.are_tokens, self.are_pixels = device, tokens, scaling == PIXELS
        self.shape = federation.example_shape
        self.has_gaps = federation.schema is not None
        self.task, self.is_regression = federation.task, federation.task == "regression"
        with warnings.catch_warnings():
            # Workers share the arrays read-only, and nothing here writes to them.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self.features = torch.from_numpy(federation.features).to(device)
            self.labels = torch.from_numpy(federation.labels).to(device)
            groups = federation.groups
            self.groups = None if groups is None else torch.from_numpy(groups).to(device)
        self.factor = torch.ones(self.shape, device=device)
        self.offset = torch.zeros(self.shape, device=device)
        amounts = self.labels.shape[1:] if self.is_regression else ()
        self.unit = torch.ones(amounts, device=device)
        self.origin = torch.zeros(amounts, device=device)
        self.units = None
        if scaling in (PIXELS, ARRAY):
            self.units = _Units(self.factor, self.offset, 255 if self.are_pixels else 1)

    def rescale(self, scaling: Scaling) -> None:
        # In place, because CUDA graphs hold these addresses.
        held = self.factor, self.offset, self.unit, self.origin
        for ours, given in zip(held, (*scaling[:2], *scaling.target), strict=True):
            ours.copy_(torch.as_tensor(given))

    def inputs(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        raw = self.features.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if self.are_tokens:
            return raw if raw.is_floating_point() else raw.long()
        scaled = torch.addcmul(self.offset, raw, self.factor, out=out)
        return scaled.nan_to_num_(0) if self.has_gaps else scaled

    def targets(self, rows: torch.Tensor) -> torch.Tensor:
        labels = self.labels[rows]
        return (labels - self.origin) / self.unit if self.is_regression else labels

    def batch(self, rows: torch.Tensor, loss: Loss) -> Batch:
        """Return examples as objectives measure them: arrays as given, and pixels from 0 to 1."""
        inputs, groups = self.inputs(rows), None if self.groups is None else self.groups[rows]
        if units := self.units:
            inputs = (inputs - units.offset) / (units.scale * units.factor)
            inputs = inputs.where(units.factor != 0, 0)
        return Batch(inputs, self.targets(rows), self.are_pixels, groups, loss)

    def exposed(self, module: nn.Module) -> nn.Module:
        """Return the module as a function of the inputs of a `batch`."""
        return _Exposed(module, self.units)

    def sample(self, count: int) -> torch.Tensor:
        """Return rows from all over the data."""
        rows = np.linspace(0, len(self.labels) - 1, count).astype(np.int64)
        return torch.from_numpy(rows).to(self.device)

    def one_of_each_class(self) -> torch.Tensor:
        has_classes = self.labels.ndim == 1 and not self.is_regression
        classes = self.labels.bincount().nonzero() if has_classes else self.labels[:0]
        rows = [
            int((self.labels == label).byte().argmax()) for label in classes[:MAX_CLASSES_PROBED]
        ]
        return torch.tensor(rows, dtype=torch.int64, device=self.device)
