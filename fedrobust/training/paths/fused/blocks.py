"""The networks that the fused kernels train: a chain of blocks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Block:
    """A convolution with stride 1, then optionally a ReLU and non-overlapping max-pooling.

    A linear layer is a block on a 1x1 image. Activations are stored as (example, row, column,
    channel), and weights as (kernel row, kernel column, channel, output).
    """

    height: int
    width: int
    channels: int
    outputs: int
    kernel_height: int = 1
    kernel_width: int = 1
    pad_height: int = 0
    pad_width: int = 0
    pool: int = 1
    relu: bool = False
    bias: bool = True

    @property
    def is_linear(self) -> bool:
        return self.height == self.width == 1 and self.pad_height == self.pad_width == 0

    @property
    def out_height(self) -> int:
        return (self.height + 2 * self.pad_height - self.kernel_height + 1) // self.pool

    @property
    def out_width(self) -> int:
        return (self.width + 2 * self.pad_width - self.kernel_width + 1) // self.pool

    @property
    def patch_size(self) -> int:
        return self.kernel_height * self.kernel_width * self.channels

    @property
    def input_size(self) -> int:
        return self.height * self.width * self.channels

    @property
    def output_size(self) -> int:
        return self.out_height * self.out_width * self.outputs


@dataclass(frozen=True)
class Dropout:
    chance: float
    whole_channels: bool


@dataclass(frozen=True)
class Layer:
    """A block, the name of the submodule whose weights it uses, and the dropout on its inputs."""

    block: Block
    source: str
    dropouts: tuple[Dropout, ...] = ()
    log_softmax: bool = False


# What a forward kernel records in place of a pooling winner where the ReLU passes no gradient.
NO_WINNER = 127
