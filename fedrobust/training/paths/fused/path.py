"""What the fused CPU and GPU paths share: the chain of blocks and its parameters' layout."""

from dataclasses import dataclass, replace

import torch

from fedrobust.models.state import trainable, unflatten
from fedrobust.training.paths.base import UnsupportedError, Workload
from fedrobust.training.paths.batched import BatchedPath
from fedrobust.training.paths.fused.blocks import Block
from fedrobust.training.paths.fused.tracing import trace_layers

# Sixteen float32 numbers fill a cache line or an AVX-512 register, and span a tensor-core tile.
ALIGNMENT = 16


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@dataclass(frozen=True)
class PlacedBlock:
    """A block, and where its weights and biases start in a user's row of parameters."""

    block: Block
    weights_at: int
    biases_at: int


class FusedPath(BatchedPath):
    """Lays the parameters out for kernels, with outputs padded by channels of zeros.

    A padded channel has no weights in or out, so it gets no gradient and stays zero.
    """

    def __init__(self, workload: Workload, conv_multiple: int) -> None:
        super().__init__(workload)
        if self.examples.are_tokens:
            raise UnsupportedError("the inputs are tokens")
        layers = trace_layers(self.module, self.examples.offset)
        self.classes = layers[-1].block.outputs
        if self.classes == 1 or not self.loss.is_cross_entropy:
            raise UnsupportedError("the loss is not plain cross-entropy")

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
            self.chain.append(PlacedBlock(replace(block, outputs=outputs), weights_at, biases_at))
        sources = torch.cat(pieces)
        self.row_size = len(sources)
        self._sources = sources.to(self.device)
        self._destinations = sources.argsort()[:count].to(self.device)

    def pack(self, flat: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(flat, (0, 1)).index_select(0, self._sources)

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        return row.index_select(-1, self._destinations)


def _filled(positions: torch.Tensor, length: int, filler: int) -> torch.Tensor:
    missing = round_up(length, ALIGNMENT) - len(positions)
    return torch.nn.functional.pad(positions, (0, missing), value=filler)
