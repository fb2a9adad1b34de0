"""Tile sizes and compiler options for each matrix product.

A general rule comes first. Where a bf16 training step resembles one of the paper's ConvNet, the
best tiles of a search on an H200 replace it.
"""

from typing import NamedTuple

from triton import next_power_of_2

from fedrobust.training.paths.fused.blocks import Block
from fedrobust.training.paths.fused.path import ALIGNMENT

# A small filter over a large image is one tile with a long sum. Splitting it fills the card.
POSITIONS_PER_SPLIT = 1024
# With fewer users than this, tall tiles leave much of the card idle.
USERS_FOR_TALL_TILES = 32


class Tiling(NamedTuple):
    sizes: dict[str, int]
    options: dict[str, int]


class Tiler:
    def __init__(self, users: int, batch_size: int, operand_bytes: int, training: bool) -> None:
        self._users, self._batch_size = users, batch_size
        # Float32 tiles are half as deep, to fit the same shared memory and registers.
        self._depth = 128 // operand_bytes
        self._searched = training and operand_bytes == 2

    def forward(self, block: Block) -> Tiling:
        places = next_power_of_2(block.pool**2)
        positions = self._batch_size * block.out_height * block.out_width * places
        rows = tile(positions, 2 * self._depth)
        depth = tile(block.patch_size, self._depth // 2 if rows > 32 else 2 * self._depth)
        outputs, options = tile(block.outputs, 64), {}
        if self._is_small_linear(block):
            outputs, options = tile(block.outputs, 32), {"num_stages": 5}
        elif self._searched and block.pool == 2 and positions >= 256:
            if block.patch_size <= 32 and block.outputs <= 32:
                rows, options = 64, {"num_warps": 2}
            elif _suits_tall_tiles(block) and self._users >= USERS_FOR_TALL_TILES:
                rows = 256
        sizes = {"TWINDOWS": rows // places, "TPLACES": places, "TK": depth, "TO": outputs}
        return Tiling(sizes, options)

    def input_gradient(self, block: Block) -> Tiling:
        sizes = {
            "TM": tile(self._batch_size * block.height * block.width, 2 * self._depth),
            "TI": tile(block.channels, 64),
            "TO": tile(block.outputs, self._depth),
        }
        if self._is_small_linear(block):
            wide = {"TI": tile(block.channels, 128), "TO": tile(block.outputs, 32)}
            return Tiling(sizes | wide, {"num_warps": 2})
        return Tiling(sizes, {})

    def weight_step(self, block: Block, rows: int, positions: int) -> Tiling:
        aligned = has_aligned_channels(block)
        sizes = {
            "TM": tile(positions, self._depth),
            "TK": tile(rows, 2 * self._depth if aligned else 32),
            "TO": tile(block.outputs, 64),
        }
        if self._is_small_linear(block):
            return Tiling(sizes | {"TK": tile(rows, 32)}, {})
        is_one_long_sum = 128 <= positions < 2 * POSITIONS_PER_SPLIT
        if self._searched and aligned and is_one_long_sum and not block.is_linear:
            return Tiling(sizes | {"TM": 128, "TK": tile(rows, 64)}, {"num_stages": 2})
        return Tiling(sizes, {})

    def _is_small_linear(self, block: Block) -> bool:
        return self._searched and block.is_linear and block.outputs <= 64 and self._batch_size <= 16


def has_aligned_channels(block: Block) -> bool:
    return block.channels % ALIGNMENT == 0


def _suits_tall_tiles(block: Block) -> bool:
    """They fill the registers, so there is no room for the masks that padding needs."""
    is_padded = block.pad_height > 0 or block.pad_width > 0
    return has_aligned_channels(block) and block.patch_size >= 512 and not is_padded


def tile(size: int, largest: int) -> int:
    """Return a power of two that covers `size` if it can. Tensor cores need at least 16."""
    return int(max(16, min(next_power_of_2(size), largest)))
