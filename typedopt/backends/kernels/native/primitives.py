"""Single machine operations, as functions that compiled code can call."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from typedopt.backends.kernels.records import dtype_of
from typedopt.stubs.numba import (
    AbstractTemplate,
    cgutils,
    config,
    cpu_target,
    from_dtype,
    global_compiler_lock,
    infer_global,
    ir,
    lower_builtin,
    njit,
    types,
)

type Ir = Any  # An LLVM builder, value or type, or a Numba type.
F = TypeVar("F")
R = TypeVar("R")

WORD = ir.IntType(64)
OPTIONS = {"error_model": "numpy", "_nrt": False}
# Numba's defaults. Code that is not optimized calls Numba's run-time library, and cannot link.
_SETTINGS = {"OPT": 3, "DISABLE_JIT": 0, "DEBUG_JIT": 0, "DEBUGINFO_DEFAULT": 0}


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Set aside the settings with which users debug their own Numba code, while ours compiles."""
    with global_compiler_lock:
        _ = cpu_target.target_context  # It reads the settings once, and should find the user's.
        theirs = {name: getattr(config, name) for name in _SETTINGS}
        vars(config).update({name: type(theirs[name])(ours) for name, ours in _SETTINGS.items()})
        try:
            yield
        finally:
            vars(config).update(theirs)


def define(key: Ir, typer: Callable[..., Ir], emit: Callable[..., Ir], *match: Ir) -> None:
    """Teach Numba a function: `typer` maps argument types to a result type, or to None."""

    def generic(_: object, args: tuple[Ir, ...], __: object) -> Ir:
        plain = [types.unliteral(arg) for arg in args]
        result = typer(*plain)
        return None if result is None else result(*plain)

    def lower(context: Ir, builder: Ir, signature: Ir, args: list[Ir]) -> Ir:
        value = emit(builder, *args)
        result = signature.return_type
        if result == types.none:
            return context.get_dummy_value()
        wanted = context.get_value_type(result)
        is_address = value.type == WORD and wanted != WORD
        return builder.inttoptr(value, wanted) if is_address else value

    template = type(
        "Primitive", (AbstractTemplate,), {"key": staticmethod(key), "generic": generic}
    )
    infer_global(key, types.Function(template))
    lower_builtin(key, *(match or [types.VarArg(types.Any)]))(lower)


def primitive(result: Ir) -> Callable[[Callable[..., Ir]], Callable[..., Ir]]:
    """Turn `emit(builder, *values)` into a function of the values.

    `result` is a Numba type, or a function from the argument types to one.
    """

    def decorate(emit: Callable[..., Ir]) -> Callable[..., Ir]:
        define(emit, (lambda *_: result) if isinstance(result, types.Type) else result, emit)
        return emit

    return decorate


def helper(function: F) -> F:
    """Compile a function of integers for other compiled functions to call."""
    signature = types.int64(*[types.int64] * (len(function.__annotations__) - 1))
    # Inlined, since a call would link in Numba's run-time library to pass on exceptions.
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    with default_settings():
        return njit(signature, **options, **OPTIONS)(function)


def call_named(builder: Ir, name: str, result: Ir, *args: Ir) -> Ir:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def pointer(builder: Ir, address: Ir, item: Ir, index: Ir | None = None) -> Ir:
    """Point at an item of the table that starts at an integer address."""
    start = builder.inttoptr(address, item.as_pointer())
    return start if index is None else builder.gep(start, [index])


def vector_like(value: Ir, item: Ir) -> Ir:
    """Return the type of a vector of `item` with as many lanes as `value`."""
    return ir.VectorType(item, value.type.count)


def splat(builder: Ir, value: Ir, count: int) -> Ir:
    """Copy a scalar to every lane of a vector."""
    index = ir.IntType(32)
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, count)(None))


def converted(builder: Ir, value: Ir, item: Ir) -> Ir:
    """Convert a real number, or a vector of them, to another precision."""
    is_vector = isinstance(value.type, ir.VectorType)
    kind = vector_like(value, item) if is_vector else item
    if value.type == kind:
        return value
    return builder.fpext(value, kind) if item == ir.DoubleType() else builder.fptrunc(value, kind)


def external(name: str) -> Callable[..., int]:
    """Declare a C function whose arguments and result are pointers or words."""
    return primitive(types.int64)(lambda builder, *args: call_named(builder, name, WORD, *args))


def struct_at(dtype: np.dtype[np.void]) -> Callable[[int, int], Ir]:
    """Return a function that views an entry of the table of structs at an address."""

    def emit(builder: Ir, address: Ir, index: Ir) -> Ir:
        return builder.add(address, builder.mul(index, WORD(dtype.itemsize)))

    return primitive(from_dtype(dtype))(emit)


def record_at(record: type[R]) -> Callable[[int, int], R]:
    """Like `struct_at`, for one of our own records."""
    return cast("Callable[[int, int], R]", struct_at(dtype_of(record)))


@primitive(types.CPointer(types.int64))
def words(_: Ir, address: Ir) -> Ir:
    """View memory as int64 values."""
    return address


@primitive(types.int64)
def call(builder: Ir, address: Ir, *args: Ir) -> Ir:
    """Call the compiled function at an address."""
    return builder.call(pointer(builder, address, ir.FunctionType(WORD, [WORD] * len(args))), args)


@primitive(types.int64)
def stack_space(builder: Ir) -> Ir:
    """Return the address of 16 words that live until the caller returns."""
    return builder.ptrtoint(cgutils.alloca_once(builder, WORD, size=16), WORD)


@primitive(types.int64)
def divide(builder: Ir, a: Ir, b: Ir) -> Ir:
    """Divide integers that are not negative, without the fix-ups of `//`."""
    return builder.udiv(a, b)


@primitive(types.int64)
def lesser(builder: Ir, a: Ir, b: Ir) -> Ir:
    """Return the smaller integer. It compiles much faster than `min`."""
    return builder.select(builder.icmp_signed("<", a, b), a, b)


@primitive(types.int64)
def atomic_read(builder: Ir, address: Ir) -> Ir:
    """Read a word that other threads write."""
    return builder.load_atomic(pointer(builder, address, WORD), "acquire", 8)


@primitive(types.int64)
def atomic_add(builder: Ir, address: Ir, value: Ir) -> Ir:
    """Add to a word, and return what it was."""
    return builder.atomic_rmw("add", pointer(builder, address, WORD), value, "monotonic")


@primitive(types.int64)
def atomic_swap(builder: Ir, address: Ir, value: Ir) -> Ir:
    """Replace a word, and return what it was."""
    return builder.atomic_rmw("xchg", pointer(builder, address, WORD), value, "seq_cst")


@primitive(types.boolean)
def atomic_change(builder: Ir, address: Ir, old: Ir, new: Ir) -> Ir:
    """Replace a word if it is `old`, and tell whether it was."""
    outcome = builder.cmpxchg(pointer(builder, address, WORD), old, new, "seq_cst")
    return builder.extract_value(outcome, 1)


@primitive(types.none)
def pause(builder: Ir) -> None:
    """Tell the processor that this is a waiting loop."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        call_named(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.none)
def write_short(builder: Ir, address: Ir, value: Ir) -> None:
    """Write the low 16 bits of an integer."""
    builder.store(builder.trunc(value, ir.IntType(16)), pointer(builder, address, ir.IntType(16)))


@primitive(types.none)
def copy_item(builder: Ir, target: Ir, source: Ir, itemsize: Ir) -> None:
    """Copy 1, 2, 4 or 8 bytes."""
    for size in (1, 2, 4, 8):
        with builder.if_then(builder.icmp_signed("==", itemsize, WORD(size))):
            item = ir.IntType(8 * size)
            value = builder.load(pointer(builder, source, item), align=1)
            builder.store(value, pointer(builder, target, item), align=1)
