"""Arrays that record the ONNX operators applied to them, and compute nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from typedopt.graph.operations import OPERATIONS
from typedopt.trees import Opaque

# The graph's operations that are one ONNX operator each.
_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "power": "Pow",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "cos": "Cos",
    "sin": "Sin",
    "tanh": "Tanh",
    "floor": "Floor",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
    "where": "Where",
}
# These are no operators. A vector only groups scalars, such as a clock's, and is never written.
INPUT, CONSTANT, VECTOR = "input", "constant", "vector"


def _method(op: str, *, reflected: bool = False) -> Callable[..., Symbol]:
    return lambda *args: elementwise(op, *(reversed(args) if reflected else args))


@attrs.frozen(eq=False, repr=False)
class Symbol(Opaque):
    """A value of an ONNX graph.

    Attributes:
        op: The operator that gives it, or `INPUT`, `CONSTANT` or `VECTOR`.
        value: A constant's value.
    """

    op: str
    shape: tuple[int, ...]
    dtype: str
    args: tuple[Symbol, ...] = ()
    value: NDArray[np.generic] | None = None

    __add__, __sub__, __mul__ = _method("add"), _method("subtract"), _method("multiply")
    __lt__, __gt__ = _method("less"), _method("less", reflected=True)
    __le__, __ge__ = _method("less_equal"), _method("less_equal", reflected=True)
    __abs__ = _method("abs")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> Symbol:
        if not isinstance(index, slice):
            return self.args[index]
        start, stop, _ = index.indices(len(self))
        bounds = constant([start], "int64"), constant([stop], "int64")
        return Symbol("Slice", (stop - start,), self.dtype, (self, *bounds))


type Operand = Symbol | ArrayLike


def constant(value: ArrayLike, dtype: str | None = None) -> Symbol:
    """Return a value that is known when the step is exported."""
    array = np.asarray(value, dtype)
    return Symbol(CONSTANT, array.shape, array.dtype.name, value=array)


def vector(entries: Sequence[Symbol]) -> Symbol:
    """Group scalars of one dtype."""
    return Symbol(VECTOR, (len(entries),), entries[0].dtype, tuple(entries))


def cast(value: Operand, dtype: str) -> Symbol:
    """Convert to a dtype."""
    if not isinstance(value, Symbol):
        return constant(value, dtype)
    if value.dtype == dtype:
        return value
    if value.op == VECTOR:
        return vector([cast(each, dtype) for each in value.args])
    if value.value is not None:
        return constant(value.value, dtype)
    return Symbol("Cast", value.shape, dtype, (value,))


def elementwise(op: str, *operands: Operand) -> Symbol:
    """Apply an elementwise operation of the graph. Plain numbers take the last symbol's dtype."""
    dtype = [each.dtype for each in operands if isinstance(each, Symbol)][-1]
    args = tuple(each if isinstance(each, Symbol) else cast(each, dtype) for each in operands)
    if all(each.value is not None for each in args):
        return constant(getattr(np, op)(*(each.value for each in args)))
    if op in _COMPOSED:
        return _COMPOSED[op](*args)
    if op in ("add", "subtract", "multiply", "divide"):
        args = _guarded(*args), _guarded(*reversed(args))
    shape = np.broadcast_shapes(*(each.shape for each in args))
    return Symbol(_OPERATORS[op], shape, "bool" if OPERATIONS[op].predicate else dtype, args)


def _guarded(x: Symbol, other: Symbol) -> Symbol:
    """Hide a constant that is 0 or 1 only in float32, or onnxruntime would drop its operation."""
    if x.value is None or x.shape or x.value in (0, 1) or x.value.astype("float32") not in (0, 1):
        return x
    return elementwise("where", _is_nan(other), x, x)


def _is_nan(x: Symbol) -> Symbol:
    return elementwise("not_equal", x, x)


def _extreme(a: Symbol, b: Symbol, wins: Symbol) -> Symbol:
    # The standard does not say what Max and Min make of NaN, and runtimes differ.
    return elementwise("where", elementwise("logical_or", wins, _is_nan(a)), a, b)


def _log1p(x: Symbol) -> Symbol:
    """Cancel the rounding error of 1 + x, as Kahan does."""
    u = x + 1
    exact = elementwise("equal", u - 1, x)
    plain = elementwise("log", u)
    mended = plain * elementwise("divide", x, u - 1)
    return elementwise(
        "where", elementwise("equal", u, 1), x, elementwise("where", exact, plain, mended)
    )


def _expm1(x: Symbol) -> Symbol:
    """Near 0, subtract nothing: e^x - 1 is tanh(x/2)·(e^x + 1)."""
    u = elementwise("exp", x)
    return elementwise("where", abs(x) < 0.5, elementwise("tanh", x * 0.5) * (u + 1), u - 1)


# The graph's operations that ONNX has no operator for.
_COMPOSED: dict[str, Callable[..., Symbol]] = {
    "not_equal": lambda a, b: elementwise("logical_not", elementwise("equal", a, b)),
    "maximum": lambda a, b: _extreme(a, b, a > b),
    "minimum": lambda a, b: _extreme(a, b, a < b),
    "log1p": _log1p,
    "expm1": _expm1,
}


def total(x: Symbol) -> Symbol:
    """Add up all the elements."""
    if 0 in x.shape:
        return constant(0, x.dtype)
    return Symbol("ReduceSum", (), x.dtype, (x,)) if x.shape else x


def largest(x: Symbol) -> Symbol:
    """Return the largest element, or NaN if any is."""
    if 0 in x.shape:
        return constant(-np.inf, x.dtype)
    nans = total(cast(_is_nan(x), x.dtype))
    return elementwise("where", nans > 0, np.nan, Symbol("ReduceMax", (), x.dtype, (x,)))


def shaped(op: str, x: Symbol, shape: tuple[int, ...]) -> Symbol:
    """Apply "Expand" or "Reshape"."""
    if 0 in shape:  # To Reshape, a length of 0 means "as before".
        return constant(np.empty(shape), x.dtype)
    return x if x.shape == shape else Symbol(op, shape, x.dtype, (x, constant(shape, "int64")))


def tiled(x: Symbol, repeats: tuple[int]) -> Symbol:
    """Repeat a one-dimensional array."""
    return Symbol("Tile", (len(x) * repeats[0],), x.dtype, (x, constant(repeats, "int64")))
