"""The vocabulary of generated kernels, on one thread's vectors of four elements or of one.

Operators and the 16-bit conversions are the CPU's own, so both give the same bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from typedopt.backends.cuda import elementary
from typedopt.backends.cuda.records import ABSENT, BLOCK, GLOBAL_MEMORY, LANES, WARP
from typedopt.backends.kernels.native import halves, lanes
from typedopt.backends.kernels.native.lanes import ITEMS, Lanes, by_lane, pack, splat_as, unpack
from typedopt.backends.kernels.native.primitives import (
    WORD,
    Ir,
    call_named,
    converted,
    divide,
    primitive,
    splat,
)
from typedopt.backends.kernels.native.words import Codec, rounding_noise, scramble
from typedopt.graph import blocks
from typedopt.graph.precision import DITHER, NOISE, POSITION_FACTOR, POSITIONS
from typedopt.graph.storage import NARROW
from typedopt.stubs.numba import ir, types

_INDEX, _SHORT, _SINGLE, _DOUBLE = ir.IntType(32), ir.IntType(16), ir.FloatType(), ir.DoubleType()
_BYTE = ir.IntType(8)
# A thread adds up its few terms in their own precision, once at each of these scales. One of the
# sums is clear of both ends of float32's range.
_SCALES = (1.0, 2.0**-70, 2.0**90)
_TINY = 2.0**-80


_maximum = functools.partial(elementary.emit, "maximum")


def _pointer(builder: Ir, address: Ir, offset: Ir, kind: Ir) -> Ir:
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer(GLOBAL_MEMORY))


def _alignment(vector: Ir) -> int:
    bits = getattr(vector.element, "width", 32 << (vector.element == _DOUBLE))
    return int(vector.count * bits // 8)


def _load(dtype: str, count: int, builder: Ir, address: Ir, offset: Ir, needed: Ir) -> Ir:
    kind = ir.VectorType(ITEMS.get(dtype) or halves.item_of(dtype), count)
    if count == 1:
        needed = builder.and_(needed, builder.icmp_signed("!=", offset, WORD(ABSENT)))
    at = _pointer(builder, address, offset, kind)
    return lanes.zero_unless(builder, needed, lambda: builder.load(at, align=_alignment(kind)))


def _store(dtype: str, builder: Ir, address: Ir, offset: Ir, needed: Ir, value: Ir) -> None:
    if dtype in halves.CODECS:
        value = halves.CODECS[dtype][1](builder, converted(builder, value, _SINGLE))
    with builder.if_then(needed):
        at = _pointer(builder, address, offset, value.type)
        builder.store(value, at, align=_alignment(value.type))


def _load_short(dtype: str, count: int, builder: Ir, *access: Ir) -> Ir:
    return halves.CODECS[dtype][0](builder, _load(dtype, count, builder, *access))


def _load_scale(count: int, builder: Ir, address: Ir, offset: Ir, needed: Ir) -> Ir:
    at = _pointer(builder, address, offset, _BYTE)
    byte = lanes.zero_unless(builder, needed, lambda: builder.load(at))
    return splat(builder, builder.uitofp(byte, _SINGLE), count)


def _store_scale(builder: Ir, address: Ir, offset: Ir, needed: Ir, value: Ir) -> None:
    """Have the first thread of a block write its byte."""
    place = builder.and_(_register(builder, "tid.x"), WORD(blocks.LENGTH // value.type.count - 1))
    with builder.if_then(builder.and_(needed, builder.icmp_signed("==", place, WORD(0)))):
        byte = builder.fptoui(unpack(builder, value)[0], _BYTE)
        builder.store(byte, _pointer(builder, address, offset, _BYTE))


def _largest(builder: Ir, vector: Ir) -> Ir:
    """Reduce a block, whose threads all get the result. All of a warp's must call this."""

    def larger(a: Ir, b: Ir) -> Ir:
        return builder.select(builder.icmp_unsigned(">", a, b), a, b)

    value = builder.zext(functools.reduce(larger, unpack(builder, vector)), _INDEX)
    distance = blocks.LENGTH // vector.type.count
    while distance := distance // 2:
        value = larger(value, _shuffle("bfly", distance, builder, value))
    return value


def _in_blocks(op: str, builder: Ir, *args: Ir) -> Ir:
    return getattr(Codec(builder, _INDEX, _largest, _within), op)(*args)


def _within(builder: Ir, value: Ir, index: Ir, stop: Ir, neutral: Ir) -> Ir:
    """Put a neutral value in the place of a vector that starts at `stop` or after."""
    others = splat(builder, converted(builder, neutral, value.type.element), value.type.count)
    is_inside = builder.icmp_signed("<", index, stop) if value.type.count == 1 else ir.IntType(1)(1)
    return builder.select(is_inside, value, others)


def _load_position(bit: int, count: int, builder: Ir, _: Ir, offset: Ir, __: Ir) -> Ir:
    offsets = [builder.add(offset, WORD(lane * POSITION_FACTOR)) for lane in range(count)]
    parts = [builder.trunc(builder.lshr(at, WORD(bit)), _SHORT) for at in offsets]
    return builder.uitofp(pack(builder, parts), ir.VectorType(_SINGLE, count))


def _read(dtype: str, builder: Ir, address: Ir, index: Ir) -> Ir:
    """Read a scalar from a table that has eight bytes for each."""
    at = _pointer(builder, address, builder.mul(index, WORD(8)), ITEMS.get(dtype, WORD))
    return builder.sitofp(builder.load(at), _DOUBLE) if dtype == "int64" else builder.load(at)


def _write(dtype: str, builder: Ir, address: Ir, index: Ir, value: Ir) -> None:
    item = ITEMS.get(dtype)
    value = converted(builder, value, item) if item else builder.fptosi(value, WORD)
    builder.store(value, _pointer(builder, address, builder.mul(index, WORD(8)), value.type))


def _accumulate(op: str, builder: Ir, sums: Ir, terms: Ir) -> Ir:
    """Take in terms one by one, so that the width of the loop does not change the result."""
    for term in unpack(builder, terms):
        term = builder.fmul(pack(builder, [term] * len(_SCALES)), sums.type(list(_SCALES)))
        term = builder.fmul(term, term) if op == "sum_squares" else term
        sums = by_lane(_maximum, builder, sums, term) if op == "max" else builder.fadd(sums, term)
    return sums


def _finish(op: str, builder: Ir, sums: Ir) -> Ir:
    """Return a thread's result in float64, from a scale at which it stayed in range."""
    power = 2 if op == "sum_squares" else 1
    plain, large, small = (
        builder.fmul(converted(builder, value, _DOUBLE), _DOUBLE(scale**-power))
        for value, scale in zip(unpack(builder, sums), _SCALES, strict=True)
    )
    if op == "max" or sums.type.element == _DOUBLE:
        return plain
    size = elementary.emit("abs", builder, plain)
    is_finite = builder.fcmp_ordered("<", size, _DOUBLE(math.inf))
    if op == "sum_squares":
        plain = builder.select(builder.fcmp_ordered("<", plain, _DOUBLE(_TINY)), small, plain)
    return builder.select(is_finite, plain, large)


def _register(builder: Ir, name: str) -> Ir:
    return builder.zext(call_named(builder, f"llvm.nvvm.read.ptx.sreg.{name}", _INDEX), WORD)


def _thread_index(builder: Ir) -> Ir:
    first = builder.mul(_register(builder, "ctaid.x"), WORD(BLOCK))
    return builder.add(first, _register(builder, "tid.x"))


def _shuffle(kind: str, distance: int, builder: Ir, word: Ir) -> Ir:
    everyone, last_lane = _INDEX(-1), _INDEX(WARP - 1)
    arguments = (everyone, word, _INDEX(distance), last_lane)
    return call_named(builder, f"llvm.nvvm.shfl.sync.{kind}.i32", _INDEX, *arguments)


def _keep(combine: Callable[..., Ir], builder: Ir, address: Ir, index: Ir, value: Ir) -> None:
    """Reduce a warp's values by halves, and write the result. All its threads must call this."""
    distance = WARP
    while distance := distance // 2:
        pair = builder.bitcast(value, ir.VectorType(_INDEX, 2))
        other = by_lane(functools.partial(_shuffle, "down", distance), builder, pair)
        value = combine(builder, value, builder.bitcast(other, _DOUBLE))
    lane = builder.and_(_register(builder, "tid.x"), WORD(WARP - 1))
    with builder.if_then(builder.icmp_signed("==", lane, WORD(0))):
        _write("float64", builder, address, index, value)


def _vocabulary() -> dict[str, object]:
    def first(*args: Ir) -> Ir:
        return args[0]

    bind = functools.partial
    functions: dict[str, tuple[Ir, Callable[..., Ir]]] = {
        "thread_index": (types.int64, _thread_index),
        "locate": (types.int64, lambda builder, *args: call_named(builder, "locate", WORD, *args)),
        "within": (first, _within),
        DITHER: (first, halves.dither),
        NOISE: (first, rounding_noise),
        "scramble": (first, scramble),
        "round_bfloat16": (first, halves.round_bfloat16),
        "round_float16": (first, halves.round_float16),
        "keep_sum": (types.none, bind(_keep, ir.IRBuilder.fadd)),
        "keep_max": (types.none, bind(_keep, _maximum)),
    }
    for name in elementary.FUNCTIONS:
        functions[name] = (first, bind(by_lane, bind(elementary.emit, name)))
    for name in blocks.OPERATIONS:
        functions[name] = (first, bind(_in_blocks, name))
    for op in ("sum", "sum_squares", "max"):
        functions[f"accumulate_{op}"] = (first, bind(_accumulate, op))
        functions[f"finish_{op}"] = (types.float64, bind(_finish, op))
    for dtype in (*ITEMS, "int64"):
        kind = {"bool": types.boolean, "float32": types.float32}.get(dtype, types.float64)
        functions[f"read_{dtype}"] = (kind, bind(_read, dtype))
        functions[f"write_{dtype}"] = (types.none, bind(_write, dtype))
    for dtype in ("float32", "float64"):
        item, sums = ITEMS[dtype], len(_SCALES)
        functions[f"to_{dtype}"] = (bind(Lanes.of, dtype=dtype), bind(converted, item=item))
        functions[f"start_{dtype}"] = (Lanes(dtype, sums), bind(splat_as, dtype, sums))
    for count in (LANES, 1):
        singles = Lanes("float32", count)
        for buffer, bit in POSITIONS.items():
            functions[f"load_{buffer.dtype}_x{count}"] = (singles, bind(_load_position, bit, count))
        functions[f"load_scale_x{count}"] = (singles, bind(_load_scale, count))
        functions[f"store_scale_x{count}"] = (types.none, _store_scale)
        for dtype in ITEMS:
            kind = Lanes(dtype, count)
            functions[f"splat_{dtype}_x{count}"] = (kind, bind(splat_as, dtype, count))
        for dtype in ("float32", "float64", *NARROW):
            kind, load = (Lanes(dtype, count), _load) if dtype in ITEMS else (singles, _load_short)
            functions[f"load_{dtype}_x{count}"] = (kind, bind(load, dtype, count))
            functions[f"store_{dtype}_x{count}"] = (types.none, bind(_store, dtype))
    shared = ("words", "where", "logical_not", "real", "lesser", "INF", "NAN")
    return (
        {name: lanes.vocabulary(LANES, streaming=False)[name] for name in shared}
        | {"divide": divide}
        | {
            name: primitive(result)(lambda *args, emit=emit: emit(*args))
            for name, (result, emit) in functions.items()
        }
    )


VOCABULARY = _vocabulary()
