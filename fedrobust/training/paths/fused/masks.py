"""Dropout's masks, which the CPU and GPU kernels both draw in this way.

In 32-bit arithmetic, a unit is kept if `mix(mix(place) ^ mix(key + salt)) >= threshold`. The key
stands for (seed, round, user, step), and the place is `example * units + unit`, with the example's
position in its batch. So a mask does not depend on the group, the thread or the worker.
"""

from dataclasses import dataclass

# MurmurHash3's finaliser: `mix` shifts by 16, multiplies, shifts by 13, multiplies, shifts by 16.
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35


@dataclass(frozen=True)
class Mask:
    """One dropout on a block's inputs.

    Attributes:
        units: How many draws an example gets. Channels are stored last, so a mask of whole
            channels repeats at every pixel.
        salt: Tells a model's dropouts apart.
    """

    chance: float
    units: int
    salt: int

    @property
    def threshold(self) -> int:
        return int(self.chance * 2**32)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.chance)
