"""Small float32 blocks that Numba keeps in vector registers.

Numba's loop vectoriser leaves accumulators in memory. A tile is a set of LLVM vectors, which LLVM
maps to the registers of whichever CPU it runs on. Shapes and strides must be compile-time
constants, arrays must be contiguous, offsets count elements, and nothing checks bounds.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from fedrobust.training.paths.fused.cpu.machine import vector_lengths

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)


class _Piece(NamedTuple):
    row: int
    column: int
    vector: Any


class Tile(types.Type):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__(f"Tile({rows}, {width})")
        self.rows, self.width = rows, width

    @property
    def pieces(self) -> list[_Piece]:
        lengths = vector_lengths(self.width)
        return [
            _Piece(row, sum(lengths[:index]), ir.VectorType(_FLOAT, length))
            for row in range(self.rows)
            for index, length in enumerate(lengths)
        ]

    @property
    def storage(self) -> Any:
        return ir.LiteralStructType([piece.vector for piece in self.pieces])


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, tile.storage)


def _pointers(context: Any, builder: Any, signature: Any, args: Any, tile: Tile) -> list[Any]:
    """Address each piece of the tile at (array, offset, stride), the first three arguments."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    start, stride = builder.gep(data, [args[1]]), signature.args[2].literal_value
    return [
        builder.bitcast(builder.gep(start, [_INT32(row * stride + column)]), vector.as_pointer())
        for row, column, vector in tile.pieces
    ]


def _broadcast(builder: Any, scalar: Any, vector: Any) -> Any:
    first_lane = builder.insert_element(vector(None), scalar, _INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT32, vector.count)(None))


def _multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    fused = ["contract"]
    return builder.fadd(total, builder.fmul(left, right, flags=fused), flags=fused)


def _pair_multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    pairs = ir.VectorType(_BFloat(), 32)
    signature = ir.FunctionType(total.type, [total.type, pairs, pairs])
    dot = cgutils.get_or_insert_function(
        builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512"
    )
    return builder.call(dot, [total, builder.bitcast(left, pairs), builder.bitcast(right, pairs)])


class _BFloat(ir.HalfType):
    def __str__(self) -> str:
        return "bfloat"

    @classmethod
    def __new__(cls, *_: object) -> Any:
        return object.__new__(cls)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, stride: Any, rows: Any, width: Any) -> Any:
    """Read `rows` runs of `width` numbers, `stride` apart."""
    tile = Tile(rows.literal_value, width.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _pointers(context, builder, signature, args, tile)
        return cgutils.make_anonymous_struct(
            builder, [builder.load(at, align=4) for at in pointers]
        )

    return tile(array, types.intp, stride, rows, width), generate


@intrinsic(prefer_literal=True)
def store(_: Any, array: Any, offset: Any, stride: Any, tile: Any) -> Any:
    """Write a tile where `load` would read it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for index, at in enumerate(_pointers(context, builder, signature, args, tile)):
            builder.store(builder.extract_value(args[3], index), at, align=4)

    return types.void(array, types.intp, stride, tile), generate


@intrinsic(prefer_literal=True)
def zeros(_: Any, rows: Any, width: Any) -> Any:
    tile = Tile(rows.literal_value, width.literal_value)
    return tile(rows, width), lambda *_: tile.storage(None)


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, tile: Any) -> Any:
    """Return `total + factor * tile`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = [
            _multiply_add(
                builder,
                builder.extract_value(args[0], index),
                _broadcast(builder, args[1], piece.vector),
                builder.extract_value(args[2], index),
            )
            for index, piece in enumerate(tile.pieces)
        ]
        return cgutils.make_anonymous_struct(builder, sums)

    return tile(tile, types.float32, tile), generate


@intrinsic(prefer_literal=True)
def add_outer(
    _: Any, array: Any, offset: Any, stride: Any, row: Any, total: Any, pairs: Any
) -> Any:
    """Return `total` plus the outer product of `array[offset::stride]` and a one-row tile.

    With `pairs`, every number stands for two bfloat16 values, and a product is their dot product.
    """
    multiply_add = _pair_multiply_add if pairs.literal_value else _multiply_add

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        column = _pointers(context, builder, signature, args, Tile(total.rows, 1))
        factors = [builder.load(builder.bitcast(at, _FLOAT.as_pointer())) for at in column]
        sums = [
            multiply_add(
                builder,
                builder.extract_value(args[4], index),
                _broadcast(builder, factors[piece.row], piece.vector),
                builder.extract_value(args[3], index % len(row.pieces)),
            )
            for index, piece in enumerate(total.pieces)
        ]
        return cgutils.make_anonymous_struct(builder, sums)

    return total(array, types.intp, stride, row, total, pairs), generate


@intrinsic
def transposed(_: Any, tile: Any) -> Any:
    """Transpose a square tile whose rows are single vectors."""
    side, half = tile.rows, tile.rows // 2
    zips = [
        ir.VectorType(_INT32, side)([start + lane // 2 + lane % 2 * side for lane in range(side)])
        for start in (0, half)
    ]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [builder.extract_value(args[0], row) for row in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in zips]
        return cgutils.make_anonymous_struct(builder, rows)

    return tile(tile), generate


@intrinsic
def differing_bytes(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Return a bit for each of 64 bytes, lowest first, that is set where it is not `value`."""
    vector = ir.VectorType(ir.IntType(8), 64)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        found = builder.load(
            builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer()), align=1
        )
        differs = builder.icmp_unsigned("!=", found, _broadcast(builder, args[2], vector))
        return builder.bitcast(differs, ir.IntType(64))

    return types.uint64(array, types.intp, types.uint8), generate


@njit(inline="always")
def aligned_scratch(length: int) -> Any:
    """Return at least `length` unset float32 numbers that start on a cache line."""
    memory = np.empty(length + 16, np.float32)
    return memory[-np.intp(memory.ctypes.data) // 4 % 16 :]
