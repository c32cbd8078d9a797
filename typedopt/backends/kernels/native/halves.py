"""Conversions between vectors of float32 and of fewer bits.

They need no special instructions, except for `NATIVE_FLOAT16`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from typedopt.backends.kernels.native.primitives import Ir, converted, vector_like
from typedopt.graph.storage import STORAGE
from typedopt.stubs.numba import ir

_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_HIGH_HALF = 0xFFFF0000
_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.
_SMALLEST_NORMAL = _REBIAS + (1 << 23)  # Of float16, as a float32.
_ONE_HALF = 0x3F000000  # Floats near 0.5 are as far apart as float16's denormals.


def _bits(builder: Ir, value: Ir) -> Ir:
    return builder.bitcast(value, vector_like(value, ir.IntType(32)))


def _float(builder: Ir, bits: Ir) -> Ir:
    return builder.bitcast(bits, vector_like(bits, ir.FloatType()))


def _with(operation: Callable[..., Ir], bits: Ir, constant: int) -> Ir:
    return operation(bits, bits.type([constant] * bits.type.count))


def _below(builder: Ir, bits: Ir, limit: int) -> Ir:
    return _with(lambda a, b: builder.icmp_signed("<", a, b), bits, limit)


def _wide(builder: Ir, short: Ir) -> Ir:
    return builder.zext(short, vector_like(short, ir.IntType(32)))


def _short(builder: Ir, bits: Ir) -> Ir:
    return builder.trunc(bits, vector_like(bits, ir.IntType(16)))


def _carried(builder: Ir, value: Ir, addend: Ir) -> Ir:
    """Add to the low 16 bits of a float32 and drop them. A NaN stays one."""
    bits = _bits(builder, value)
    is_nan = builder.fcmp_unordered("uno", value, value)
    total = builder.or_(builder.add(bits, addend), builder.sext(is_nan, bits.type))
    return _float(builder, _with(builder.and_, total, _HIGH_HALF))


def round_bfloat16(builder: Ir, value: Ir) -> Ir:
    """Round to nearest, with ties to even."""
    odd = _with(builder.and_, _with(builder.lshr, _bits(builder, value), 16), 1)
    return _carried(builder, value, _with(builder.add, odd, 0x7FFF))


def dither(builder: Ir, value: Ir, noise: Ir) -> Ir:
    """Round to bfloat16 as `precision.DITHER` describes."""
    addend = builder.fptoui(noise, vector_like(noise, ir.IntType(32)))
    dithered = _carried(builder, converted(builder, value, ir.FloatType()), addend)
    return converted(builder, dithered, value.type.element)


def _picked(builder: Ir, a: Ir, b: Ir, lanes: Sequence[int]) -> Ir:
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def from_bfloat16(builder: Ir, short: Ir) -> Ir:
    """Widen, exactly. One shuffle takes fewer instructions than an extension and a shift."""
    count = short.type.count
    lanes = [each for lane in range(count) for each in (lane, count + lane)]
    halves = _picked(builder, short.type(None), short, lanes)
    return builder.bitcast(halves, vector_like(short, ir.FloatType()))


def to_bfloat16(builder: Ir, value: Ir) -> Ir:
    """Narrow a value that is already rounded."""
    count = 2 * value.type.count
    halves = builder.bitcast(value, ir.VectorType(ir.IntType(16), count))
    return _picked(builder, halves, halves, range(1, count, 2))


def from_float16(builder: Ir, short: Ir) -> Ir:
    """Widen, exactly."""
    bits = _wide(builder, short)
    size = _with(builder.and_, bits, 0x7FFF)
    normal = _with(builder.add, _with(builder.shl, size, 13), _REBIAS)
    special = _with(builder.or_, normal, _INFINITY)
    shifted = _float(builder, _with(builder.or_, size, _ONE_HALF))
    denormal = _bits(builder, builder.fsub(shifted, shifted.type([0.5] * shifted.type.count)))
    size = builder.select(
        _below(builder, size, 0x0400),
        denormal,
        builder.select(_below(builder, size, 0x7C00), normal, special),
    )
    sign = _with(builder.shl, _with(builder.and_, bits, 0x8000), 16)
    return _float(builder, builder.or_(size, sign))


def to_float16(builder: Ir, value: Ir) -> Ir:
    """Narrow, rounding to nearest with ties to even."""
    bits = _bits(builder, value)
    size = _with(builder.and_, bits, _MAGNITUDE)
    odd = _with(builder.and_, _with(builder.lshr, size, 13), 1)
    normal = _with(builder.lshr, _with(builder.add, builder.add(size, odd), 0xFFF - _REBIAS), 13)
    finite = builder.select(
        _below(builder, normal, 0x7C00), normal, normal.type([0x7C00] * normal.type.count)
    )
    shifted = builder.fadd(_float(builder, size), value.type([0.5] * value.type.count))
    denormal = _with(builder.sub, _bits(builder, shifted), _ONE_HALF)
    size = builder.select(
        _below(builder, size, _SMALLEST_NORMAL),
        denormal,
        builder.select(
            _below(builder, size, _INFINITY + 1), finite, _with(builder.or_, finite, 0x0200)
        ),
    )
    sign = _with(builder.and_, _with(builder.lshr, bits, 16), 0x8000)
    return _short(builder, builder.or_(size, sign))


def round_float16(builder: Ir, value: Ir) -> Ir:
    """Round to nearest, with ties to even."""
    return from_float16(builder, to_float16(builder, value))


def _from_native(builder: Ir, short: Ir) -> Ir:
    half = builder.bitcast(short, vector_like(short, ir.HalfType()))
    return builder.fpext(half, vector_like(short, ir.FloatType()))


def _to_native(builder: Ir, value: Ir) -> Ir:
    half = builder.fptrunc(value, vector_like(value, ir.HalfType()))
    return builder.bitcast(half, vector_like(value, ir.IntType(16)))


def _from_integers(convert: Callable[..., Ir], builder: Ir, short: Ir) -> Ir:
    return convert(builder, short, vector_like(short, ir.FloatType()))


def _to_integers(bits: int, builder: Ir, value: Ir) -> Ir:
    """Narrow a whole number that is in range."""
    whole = builder.fptosi(value, vector_like(value, ir.IntType(32)))
    return builder.trunc(whole, vector_like(value, ir.IntType(bits)))


def _of_integers(convert: Callable[..., Ir], bits: int) -> tuple[Callable[..., Ir], ...]:
    return functools.partial(_from_integers, convert), functools.partial(_to_integers, bits)


def item_of(dtype: str) -> Ir:
    """Return the integer type in which a narrow dtype is loaded and stored."""
    return ir.IntType(8 * STORAGE[dtype].itemsize)


CODECS = {
    "bfloat16": (from_bfloat16, to_bfloat16),
    "float16": (from_float16, to_float16),
    "int16": _of_integers(ir.IRBuilder.sitofp, 16),
    "int8": _of_integers(ir.IRBuilder.sitofp, 8),
    "uint8": _of_integers(ir.IRBuilder.uitofp, 8),
}
# The same for float16, twice as fast, if the processor converts it. Elsewhere it would not link.
NATIVE_FLOAT16 = (_from_native, _to_native)
