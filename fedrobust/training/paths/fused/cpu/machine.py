"""This CPU's vector registers, the tile shapes that suit them, and compilation for it."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features

Kernel = Callable[..., None]

# What Numba compiles for. NUMBA_CPU_NAME=generic sets it to "", which is not the host's.
_CHOSEN = numba.config.CPU_FEATURES
_FEATURES = (get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(",")
LANES, REGISTERS = (
    (16, 32) if "+avx512f" in _FEATURES else (8, 16) if "+avx" in _FEATURES else (4, 32)
)
HAS_BF16 = LANES == 16 and "+avx512bf16" in _FEATURES
# Two multiply-add units with a latency of four cycles need this many independent sums.
SUMS_IN_FLIGHT = 8
_TILES_SOURCE = Path(__file__).with_name("tiles.py").read_bytes()


def vector_lengths(width: int) -> list[int]:
    """Cut a run into powers of two: LLVM takes any other vector apart lane by lane."""
    return [LANES] * (width // LANES) + [size for size in (8, 4, 2, 1) if width % LANES & size]


def product_tile(
    height: int, width: int, *, exact: bool, whole_vectors: bool = False
) -> tuple[int, int]:
    """Return the tile shape that covers a matrix product's result in the fewest cycles.

    Unless `exact`, the last tile of a row or column may overlap its neighbour.
    """
    widths = {*range(LANES, width + 1, LANES), *([] if whole_vectors else [width])}
    options = []
    for columns in widths:
        vectors = len(vector_lengths(columns))
        for rows in range(1, min(height, (REGISTERS - 2) // vectors - 1) + 1):
            if not (exact and (height % rows or width % columns)):
                tiles = math.ceil(height / rows) * math.ceil(width / columns)
                loads = rows + 2 * vectors  # a vector may come from the second-level cache
                cycles = max(rows * vectors, loads, SUMS_IN_FLIGHT)
                options.append((tiles * cycles, tiles * loads, rows, columns))
    return min(options)[2:]


def specialized(function: Any) -> Kernel:
    """Compile a closure whose variables are constants, and keep the machine code on disk."""
    # Numba names its cache files after the function, and two processes that compile different
    # closures under one name can swap their results. Nor does it notice edits to tiles.py.
    constants = repr([cell.cell_contents for cell in function.__closure__]).encode()
    digest = hashlib.sha256(constants + _TILES_SOURCE).hexdigest()[:16]
    function.__qualname__ = f"{function.__name__}_{digest}"
    kernel = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles its own
        kernel.enable_caching()
    return kernel
