"""Products and copies of matrices that are small enough for the vector registers.

Addresses and strides are in bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from typedopt.backends.cpu.records import BLOCK_PITCH, TILE_ROWS, panel_width
from typedopt.backends.kernels.native import halves
from typedopt.backends.kernels.native.primitives import (
    WORD,
    Ir,
    call_named,
    pointer,
    primitive,
    splat,
)
from typedopt.backends.kernels.target import vector_bytes
from typedopt.stubs.numba import cgutils, ir, types

_INDEX = ir.IntType(32)


def _at(builder: Ir, address: Ir, index: Ir | int, stride: Ir | int) -> Ir:
    index, stride = (WORD(each) if isinstance(each, int) else each for each in (index, stride))
    return builder.add(address, builder.mul(index, stride))


def _load(builder: Ir, kind: Ir, address: Ir) -> Ir:
    return builder.load(pointer(builder, address, kind), align=1)


def _store(builder: Ir, value: Ir, address: Ir) -> None:
    builder.store(value, pointer(builder, address, value.type), align=1)


def _shuffled(builder: Ir, a: Ir, b: Ir, picks: list[int]) -> Ir:
    return builder.shuffle_vector(a, b, ir.VectorType(_INDEX, len(picks))(picks))


def _multiply(kind: Ir, pitch: int, builder: Ir, *operands: Ir) -> None:
    sums, panel, block, columns, depth, adds = operands
    items_at = pointer(builder, block, kind.element)
    starts = range(0, TILE_ROWS * BLOCK_PITCH, BLOCK_PITCH)
    name = f"llvm.fmuladd.v{kind.count}{kind.element.intrinsic_name}"

    def emit(vectors: int) -> None:
        offsets = [v * vector_bytes() for v in range(vectors)]
        totals = [[cgutils.alloca_once_value(builder, kind(None)) for _ in offsets] for _ in starts]
        with cgutils.for_range(builder, depth) as loop:
            line = _at(builder, panel, loop.index, pitch)
            factors = [_load(builder, kind, _at(builder, line, 1, each)) for each in offsets]
            for start, own in zip(starts, totals, strict=True):
                item = builder.load(builder.gep(items_at, [builder.add(loop.index, WORD(start))]))
                items = splat(builder, item, kind.count)
                for factor, total in zip(factors, own, strict=True):
                    new = call_named(builder, name, kind, items, factor, builder.load(total))
                    builder.store(new, total)
        for i, own in enumerate(totals):
            for offset, total in zip(offsets, own, strict=True):
                place, new = _at(builder, sums, 1, i * pitch + offset), builder.load(total)
                added = builder.fadd(new, _load(builder, kind, place))
                _store(builder, builder.select(adds, added, new), place)

    most = pitch // vector_bytes()
    is_narrow = builder.icmp_signed("<=", columns, WORD(most // 2 * kind.count))
    with builder.if_else(is_narrow) as (narrow, wide):
        with narrow:
            emit(most // 2)
        with wide:
            emit(most)


def _transpose(kind: Ir, builder: Ir, target: Ir, target_row: Ir, source: Ir, row: Ir) -> None:
    half = kind.count // 2
    lines = [_load(builder, kind, _at(builder, source, i, row)) for i in range(kind.count)]
    low = [each for i in range(half) for each in (i, i + kind.count)]
    for _ in range(half.bit_length()):  # Each perfect shuffle trades one bit of the two indices.
        lines = [
            _shuffled(builder, lines[i], lines[i + half], [each + shift for each in low])
            for i in range(half)
            for shift in (0, half)
        ]
    for i, line in enumerate(lines):
        _store(builder, line, _at(builder, target, i, target_row))


def _round_bfloat16(builder: Ir, value: Ir) -> Ir:
    single = builder.fptrunc(value, ir.FloatType())
    rounded = halves.round_bfloat16(builder, splat(builder, single, 1))
    return builder.fpext(builder.extract_element(rounded, _INDEX(0)), value.type)


class Tiles(NamedTuple):
    """The operations on one dtype.

    Attributes:
        numbers: Views an address as a pointer.
        multiply: Takes `sums, panel, block, columns, depth, adds`. Writes or adds the
            product of `TILE_ROWS` rows of a block and a panel. The rows of the panel and of
            the sums are `panel_width` long, of which so many columns matter.
        copy_row: Takes `target, source`, and copies such a row.
        transpose: Takes `target, its stride, source, its stride`, for a square one vector wide.
        round_bfloat16: Rounds a number.
    """

    numbers: Callable[..., Ir]
    multiply: Callable[..., None]
    copy_row: Callable[..., None]
    transpose: Callable[..., None]
    round_bfloat16: Callable[..., float]


def tiles(size: int) -> Tiles:
    """Return the operations on floats of so many bytes."""
    number, item = (
        (types.float32, ir.FloatType()) if size == 4 else (types.float64, ir.DoubleType())
    )
    vector, row = (ir.VectorType(item, n) for n in (vector_bytes() // size, panel_width(size)))

    def action(emit: Callable[..., None], *fixed: object) -> Callable[..., None]:
        return primitive(types.none)(lambda *args: emit(*fixed, *args))

    return Tiles(
        primitive(types.CPointer(number))(lambda _, address: address),
        action(_multiply, vector, size * row.count),
        action(lambda builder, to, source: _store(builder, _load(builder, row, source), to)),
        action(_transpose, vector),
        primitive(number)(lambda *args: _round_bfloat16(*args)),
    )
