"""The vocabulary of generated kernels, on vectors of 16 elements, or of a block of 32.

Kernels are vectorised by construction. LLVM's loop vectoriser would give up on outputs that
may be their own inputs, and would make the order of a sum depend on the processor.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from typedopt.backends.kernels.native import halves
from typedopt.backends.kernels.native.primitives import (
    WORD,
    Ir,
    call_named,
    converted,
    define,
    divide,
    lesser,
    pointer,
    primitive,
    splat,
    words,
)
from typedopt.backends.kernels.native.words import Codec, rounding_noise, scramble
from typedopt.backends.kernels.target import processor
from typedopt.graph import blocks, precision
from typedopt.graph.operations import C_NAMES, FUNCTIONS
from typedopt.graph.storage import NARROW
from typedopt.stubs.numba import ir, models, register_model, types

_INDEX, _SHORT, _BYTE, _SINGLE = ir.IntType(32), ir.IntType(16), ir.IntType(8), ir.FloatType()
ITEMS = {"bool": ir.IntType(1), "float32": ir.FloatType(), "float64": ir.DoubleType()}
# LLVM has instructions for these. Any other function is the C library's, called for each lane.
_INTRINSICS = ("fabs", "sqrt", "floor", "maximum", "minimum")
_CONVERTS_FLOAT16 = {"+f16c", "+fp-armv8"} & set(processor()[1].split(","))
_CODECS = halves.CODECS | ({"float16": halves.NATIVE_FLOAT16} if _CONVERTS_FLOAT16 else {})


class Lanes(types.Type):  # type: ignore[misc]
    """Numba's type for a vector."""

    def __init__(self, dtype: str, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")

    def of(self, dtype: str) -> Lanes:
        """Return the type of a vector that is as long, and of another dtype."""
        return Lanes(dtype, self.count)


@register_model(Lanes)
def _model(manager: Ir, lanes: Lanes) -> Ir:
    return models.PrimitiveModel(manager, lanes, ir.VectorType(ITEMS[lanes.dtype], lanes.count))


def _suffix(kind: Ir) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def splat_as(dtype: str, count: int, builder: Ir, value: Ir) -> Ir:
    """Convert a scalar, and copy it to every lane."""
    return splat(builder, converted(builder, value, ITEMS[dtype]), count)


def _mask(builder: Ir, count: int, index: Ir, stop: Ir) -> Ir:
    """Mark the lanes before `stop`. It is never more than a chunk away, so 32 bits will do."""
    left = splat(builder, builder.trunc(builder.sub(stop, index), _INDEX), count)
    return builder.icmp_signed("<", left.type(list(range(count))), left)


def _whole_or_part(
    builder: Ir, count: int, index: Ir, stop: Ir, whole: Callable[[], Ir], part: Callable[[Ir], Ir]
) -> list[tuple[Ir, Ir]]:
    """Emit a plain access for a whole vector, a masked one for a tail, and none past `stop`."""
    outcomes = []
    is_whole = builder.icmp_signed("<=", builder.add(index, WORD(count)), stop)
    with builder.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            outcomes.append((whole(), builder.block))
        with otherwise:
            before = builder.block
            with builder.if_then(builder.icmp_signed("<", index, stop)):
                value, inside = part(_mask(builder, count, index, stop)), builder.block
            if not isinstance(value.type, ir.VoidType):
                outcomes.append(
                    (_merge(builder, (value, inside), (value.type(None), before)), builder.block)
                )
    return outcomes


def _merge(builder: Ir, *outcomes: tuple[Ir, Ir]) -> Ir:
    merged = builder.phi(outcomes[0][0].type)
    for value, block in outcomes:
        merged.add_incoming(value, block)
    return merged


def zero_unless(builder: Ir, test: Ir, emit: Callable[[], Ir]) -> Ir:
    """Emit a value that is computed only if a condition holds."""
    before = builder.block
    with builder.if_then(test):
        value, inside = emit(), builder.block
    return _merge(builder, (value, inside), (value.type(None), before))


def _load(item: Ir, count: int, builder: Ir, address: Ir, index: Ir, stop: Ir) -> Ir:
    kind = ir.VectorType(item, count)
    at = builder.bitcast(pointer(builder, address, item, index), kind.as_pointer())
    name = f"llvm.masked.load.{_suffix(kind)}.p0"
    outcomes = _whole_or_part(
        builder,
        count,
        index,
        stop,
        lambda: builder.load(at, align=1),
        lambda mask: call_named(builder, name, kind, at, _INDEX(1), mask, kind(None)),
    )
    return _merge(builder, *outcomes)


def _cached(builder: Ir, value: Ir, at: Ir) -> Ir:
    return builder.store(value, at, align=1)


def _streamed(builder: Ir, value: Ir, at: Ir) -> None:
    """Write past the caches, which saves reading the old contents. Only an aligned store can.

    The atomic operation with which a thread ends its sweep makes such stores visible.
    """
    bits = getattr(value.type.element, "width", 32) * value.type.count
    size = min(bits // 8, 64)  # A vector, or else a cache line.
    offset = builder.and_(builder.ptrtoint(at, WORD), WORD(size - 1))
    with builder.if_else(builder.icmp_signed("==", offset, WORD(0))) as (aligned, otherwise):
        with aligned:
            store = builder.store(value, at, align=size)
            store.set_metadata("nontemporal", builder.module.add_metadata([_INDEX(1)]))
        with otherwise:
            _cached(builder, value, at)


def _store(whole: Ir, builder: Ir, address: Ir, index: Ir, stop: Ir, value: Ir) -> None:
    at = pointer(builder, address, value.type.element, index)
    at = builder.bitcast(at, value.type.as_pointer())
    name = f"llvm.masked.store.{_suffix(value.type)}.p0"
    _whole_or_part(
        builder,
        value.type.count,
        index,
        stop,
        lambda: whole(builder, value, at),
        lambda mask: call_named(builder, name, ir.VoidType(), value, at, _INDEX(1), mask),
    )


def _load_short(dtype: str, count: int, builder: Ir, *access: Ir) -> Ir:
    return _CODECS[dtype][0](builder, _load(halves.item_of(dtype), count, builder, *access))


def _store_short(
    dtype: str, whole: Ir, builder: Ir, address: Ir, index: Ir, stop: Ir, value: Ir
) -> None:
    short = _CODECS[dtype][1](builder, converted(builder, value, _SINGLE))
    _store(whole, builder, address, index, stop, short)


def _scale_at(builder: Ir, address: Ir, index: Ir) -> Ir:
    return pointer(builder, address, _BYTE, builder.udiv(index, WORD(blocks.LENGTH)))


def _load_scale(builder: Ir, address: Ir, index: Ir, stop: Ir) -> Ir:
    needed = builder.icmp_signed("<", index, stop)
    byte = zero_unless(builder, needed, lambda: builder.load(_scale_at(builder, address, index)))
    return splat(builder, builder.uitofp(byte, _SINGLE), blocks.LENGTH)


def _store_scale(builder: Ir, address: Ir, index: Ir, stop: Ir, value: Ir) -> None:
    with builder.if_then(builder.icmp_signed("<", index, stop), likely=True):
        byte = builder.fptoui(builder.extract_element(value, _INDEX(0)), _BYTE)
        builder.store(byte, _scale_at(builder, address, index))


def _largest(builder: Ir, vector: Ir) -> Ir:
    name = f"llvm.vector.reduce.umax.{_suffix(vector.type)}"
    return call_named(builder, name, vector.type.element, vector)


def _in_blocks(op: str, builder: Ir, *args: Ir) -> Ir:
    # With 16 bits, a block fills only one or two registers.
    return getattr(Codec(builder, _SHORT, _largest, _within), op)(*args)


def _round_float16(builder: Ir, value: Ir) -> Ir:
    widen, narrow = _CODECS["float16"]
    return widen(builder, narrow(builder, value))


def _load_position(bit: int, count: int, builder: Ir, address: Ir, index: Ir, stop: Ir) -> Ir:
    """Count positions, unless they are in scratch memory."""
    kind = _INDEX if bit else _SHORT
    first = builder.trunc(builder.mul(index, WORD(precision.POSITION_FACTOR)), kind)
    steps = ir.VectorType(kind, count)([lane * precision.POSITION_FACTOR for lane in range(count)])
    whole = builder.lshr(
        builder.add(splat(builder, first, count), steps), steps.type([bit] * count)
    )
    counted = builder.trunc(whole, ir.VectorType(_SHORT, count)), builder.block
    with builder.if_then(builder.icmp_signed("!=", address, WORD(0)), likely=False):
        copied = _load(_SHORT, count, builder, address, index, stop), builder.block
    return builder.uitofp(_merge(builder, counted, copied), ir.VectorType(_SINGLE, count))


def _within(builder: Ir, value: Ir, index: Ir, stop: Ir, neutral: Ir) -> Ir:
    """Put a neutral value in the lanes from `stop` on."""
    count = value.type.count
    others = splat(builder, neutral, count)
    outcomes = _whole_or_part(
        builder, count, index, stop, lambda: value, lambda mask: builder.select(mask, value, others)
    )
    return _merge(builder, *outcomes)


def _keep(combine: Callable[..., Ir], builder: Ir, address: Ir, index: Ir, value: Ir) -> None:
    """Reduce the lanes by halves, and write the result."""
    while (half := value.type.count // 2) > 0:
        picks = [ir.VectorType(_INDEX, half)(list(range(at, at + half))) for at in (0, half)]
        value = combine(builder, *(builder.shuffle_vector(value, value, pick) for pick in picks))
    _write("float64", builder, address, index, builder.extract_element(value, _INDEX(0)))


def _read(dtype: str, builder: Ir, address: Ir, index: Ir) -> Ir:
    value = builder.load(pointer(builder, address, ITEMS.get(dtype, WORD), index), align=1)
    if dtype == "int64":
        return builder.sitofp(value, ITEMS["float64"])
    return converted(builder, value, ITEMS["float64"])


def _write(dtype: str, builder: Ir, address: Ir, index: Ir, value: Ir) -> None:
    value = builder.fptosi(value, WORD) if dtype == "int64" else value
    builder.store(value, pointer(builder, address, value.type, index), align=1)


def _math(name: str) -> Callable[..., Ir]:
    def emit(builder: Ir, *args: Ir) -> Ir:
        return call_named(builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)

    return emit


def _from_c(name: str, builder: Ir, *args: Ir) -> Ir:
    def call(builder: Ir, *items: Ir) -> Ir:
        kind = items[0].type
        return call_named(builder, name + "f" * (kind == ITEMS["float32"]), kind, *items)

    return by_lane(call, builder, *args)


def pack(builder: Ir, items: list[Ir]) -> Ir:
    """Make a vector of scalars."""
    vector = ir.VectorType(items[0].type, len(items))(ir.Undefined)
    for lane, item in enumerate(items):
        vector = builder.insert_element(vector, item, _INDEX(lane))
    return vector


def unpack(builder: Ir, vector: Ir) -> list[Ir]:
    """List the scalars of a vector."""
    return [builder.extract_element(vector, _INDEX(lane)) for lane in range(vector.type.count)]


def by_lane(emit: Callable[..., Ir], builder: Ir, *args: Ir) -> Ir:
    """Apply a function of scalars to scalars, or to each lane of vectors."""
    if not isinstance(args[0].type, ir.VectorType):
        return emit(builder, *args)
    columns = zip(*(unpack(builder, arg) for arg in args), strict=True)
    return pack(builder, [emit(builder, *column) for column in columns])


def _operator(key: object, emit: Callable[..., Ir], arity: int = 2, *, test: bool = False) -> None:
    def typer(*args: Ir) -> Ir:
        if isinstance(args[0], Lanes) and args == (args[0],) * arity:
            return args[0].of("bool") if test else args[0]
        return None

    define(key, typer, emit, *[Lanes] * arity)


def _define_operators() -> None:
    _operator(operator.add, ir.IRBuilder.fadd)
    _operator(operator.sub, ir.IRBuilder.fsub)
    _operator(operator.mul, ir.IRBuilder.fmul)
    _operator(operator.truediv, ir.IRBuilder.fdiv)
    _operator(operator.and_, ir.IRBuilder.and_)
    _operator(operator.or_, ir.IRBuilder.or_)
    _operator(operator.neg, ir.IRBuilder.fneg, 1)
    for key, symbol in ((operator.lt, "<"), (operator.le, "<="), (operator.eq, "==")):
        _operator(key, lambda b, x, y, symbol=symbol: b.fcmp_ordered(symbol, x, y), test=True)
    _operator(operator.ne, lambda b, x, y: b.fcmp_unordered("!=", x, y), test=True)


@functools.cache
def vocabulary(count: int, *, streaming: bool) -> dict[str, object]:
    """Return the names that a kernel uses. If `streaming`, its stores bypass the caches."""
    whole = _streamed if streaming else _cached

    def same(*args: Ir) -> Ir:
        return args[-1]

    def first(*args: Ir) -> Ir:
        return args[0]

    bind, singles = functools.partial, Lanes("float32", count)
    functions: dict[str, tuple[Ir, Callable[..., Ir]]] = {
        "where": (same, ir.IRBuilder.select),
        "logical_not": (same, ir.IRBuilder.not_),
        "real": (types.float64, lambda b, x: b.sitofp(x, ITEMS["float64"])),
        "within": (first, _within),
        "round_bfloat16": (same, halves.round_bfloat16),
        "round_float16": (same, _round_float16),
        precision.DITHER: (same, halves.dither),
        precision.NOISE: (same, rounding_noise),
        "load_scale": (singles, _load_scale),
        "store_scale": (types.none, _store_scale),
        "scramble": (same, scramble),
        "keep_sum": (types.none, bind(_keep, ir.IRBuilder.fadd)),
        "keep_max": (types.none, bind(_keep, _math("maximum"))),
    }
    for buffer, bit in precision.POSITIONS.items():
        functions[f"load_{buffer.dtype}"] = (singles, bind(_load_position, bit, count))
    for name in blocks.OPERATIONS:
        functions[name] = (first, bind(_in_blocks, name))
    for name in FUNCTIONS:
        own = C_NAMES.get(name, name)
        functions[name] = (same, _math(own) if own in _INTRINSICS else bind(_from_c, own))
    for dtype in ("float32", "float64", "int64"):
        functions[f"read_{dtype}"] = (types.float64, bind(_read, dtype))
        functions[f"write_{dtype}"] = (types.none, bind(_write, dtype))
    for dtype in ITEMS:
        functions[f"splat_{dtype}"] = (Lanes(dtype, count), bind(splat_as, dtype, count))
    for dtype in ("float32", "float64"):
        functions[f"to_{dtype}"] = (Lanes(dtype, count), bind(converted, item=ITEMS[dtype]))
        functions[f"load_{dtype}"] = (Lanes(dtype, count), bind(_load, ITEMS[dtype], count))
        functions[f"store_{dtype}"] = (types.none, bind(_store, whole))
    for dtype in NARROW:
        functions[f"load_{dtype}"] = (singles, bind(_load_short, dtype, count))
        functions[f"store_{dtype}"] = (types.none, bind(_store_short, dtype, whole))
    constants = {
        "words": words,
        "divide": divide,
        "lesser": lesser,
        "STRIDE": count,
        "INF": math.inf,
        "NAN": math.nan,
    }
    return constants | {
        name: primitive(result)(lambda *args, emit=emit: emit(*args))
        for name, (result, emit) in functions.items()
    }


_define_operators()
