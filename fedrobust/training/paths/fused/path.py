"""What the fused CPU and GPU paths share: the chain of blocks and its parameters' layout."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from fedrobust._util.arrays import ModelState
from fedrobust.models.loss import Loss
from fedrobust.models.state import trainable, unflatten
from fedrobust.training.paths.base import UnsupportedError, Workload
from fedrobust.training.paths.batched import BatchedPath
from fedrobust.training.paths.fused.blocks import Block, Layer
from fedrobust.training.paths.fused.masks import Mask
from fedrobust.training.paths.fused.tracing import trace_layers

# Sixteen float32 numbers fill a cache line or an AVX-512 register, and span a tensor-core tile.
ALIGNMENT = 16


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@dataclass(frozen=True)
class PlacedBlock:
    """A block, where its weights and biases start in a user's row, and its inputs' masks."""

    block: Block
    weights_at: int
    biases_at: int
    masks: tuple[Mask, ...]


class FusedPath(BatchedPath):
    """Lays the parameters out for kernels, with outputs padded by channels of zeros.

    A padded channel has no weights in or out, so it gets no gradient and stays zero.
    """

    def __init__(self, workload: Workload, conv_multiple: int) -> None:
        super().__init__(workload)
        if self.examples.are_tokens:
            raise UnsupportedError("the inputs are tokens")
        if self.examples.labels.ndim > 1:
            raise UnsupportedError("an example has several targets")
        if workload.optimizer != "sgd":
            raise UnsupportedError(f"they keep no gradients for {workload.optimizer}")
        layers = trace_layers(self.module, self.examples.offset)
        self.classes = layers[-1].block.outputs
        self._ends_in_log_softmax = layers[-1].log_softmax
        # A second log_softmax changes nothing, so either loss is the last layer's cross-entropy.
        is_likelihood = self._ends_in_log_softmax and _is_plain_nll(self.loss)
        has_classes = self.classes > 1 and not self.examples.labels.is_floating_point()
        if not (has_classes and (self.loss.is_cross_entropy or is_likelihood)):
            raise UnsupportedError("the loss is not plain cross-entropy over several outputs")
        self.has_dropout = any(layer.dropouts for layer in layers)
        if workload.format_1 and (self.has_dropout or self._ends_in_log_softmax):
            raise UnsupportedError("these runs were begun on another path")
        # In a tensor, so that CUDA graphs see it too.
        self.dropout_is_on = torch.ones(1, dtype=torch.int8, device=self.device)

        # Lay out the parameters' positions instead of their values; `count` marks padding.
        named = trainable(self.module)
        count = sum(parameter.numel() for parameter in named.values())
        positions = dict(zip(named, unflatten(torch.arange(count), named.values()), strict=True))
        self.chain: list[PlacedBlock] = []
        pieces: list[torch.Tensor] = []
        for index, layer in enumerate(layers):
            prefix = f"{layer.source}." if layer.source else ""
            weights = positions[prefix + "weight"]
            block = layer.block
            outputs = round_up(block.outputs, ALIGNMENT if block.is_linear else conv_multiple)
            channels = self.chain[-1].block.outputs if index else block.channels
            if weights.ndim == 2 and index:
                before = layers[index - 1].block
                weights = weights.view(-1, before.outputs, before.out_height, before.out_width)
                block = replace(block, channels=self.chain[-1].block.output_size)
            else:
                weights = weights.view(*weights.shape[:2], block.kernel_height, block.kernel_width)
                block = replace(block, channels=channels)
            padding = (0, outputs - len(weights), 0, channels - weights.shape[1])
            weights = torch.nn.functional.pad(weights.permute(2, 3, 1, 0), padding, value=count)
            biases = positions.get(prefix + "bias", torch.arange(0))
            weights_at = sum(map(len, pieces))
            pieces.append(_filled(weights.flatten(), weights.numel(), count))
            biases_at = sum(map(len, pieces))
            pieces.append(_filled(biases, outputs, count))
            block = replace(block, outputs=outputs)
            masks = self._masks(layer, block.input_size, channels)
            self.chain.append(PlacedBlock(block, weights_at, biases_at, masks))
        sources = torch.cat(pieces)
        self.row_size = len(sources)
        self._sources = sources.to(self.device)
        self._destinations = sources.argsort()[:count].to(self.device)

    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        sources = self._sources.expand(*flat.shape[:-1], -1)
        return torch.nn.functional.pad(flat, (0, 1)).gather(-1, sources)

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        return row.index_select(-1, self._destinations)

    def logits(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        for outputs in self.last_layer(state, rows):
            yield outputs.log_softmax(dim=1) if self._ends_in_log_softmax else outputs

    @abstractmethod
    def last_layer(self, state: ModelState, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Like `logits`, but before any log_softmax."""

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        self.dropout_is_on.zero_()
        try:
            yield
        finally:
            self.dropout_is_on.fill_(1)

    def _masks(self, layer: Layer, inputs: int, channels: int) -> tuple[Mask, ...]:
        earlier = sum(len(placed.masks) for placed in self.chain)
        return tuple(
            Mask(dropout.chance, channels if dropout.whole_channels else inputs, salt)
            for salt, dropout in enumerate(layer.dropouts, earlier)
        )


def _is_plain_nll(loss: Loss) -> bool:
    function = loss.function
    if type(function) is nn.NLLLoss:
        return function.weight is None and function.ignore_index < 0 and function.reduction != "sum"
    return function is nn.functional.nll_loss


def _filled(positions: torch.Tensor, length: int, filler: int) -> torch.Tensor:
    missing = round_up(length, ALIGNMENT) - len(positions)
    return torch.nn.functional.pad(positions, (0, missing), value=filler)
