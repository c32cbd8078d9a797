"""Record a portable function's arithmetic, by calling it on stand-ins for its arguments.

A stand-in holds a view of untouched bytes, one for each element, so NumPy itself works out every
reshape, slice and transpose.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt.backends.cpu.records import ADD, MULTIPLY, PRODUCT, ROUND, SYMMETRIC
from typedopt.graph.variant import TRACED, Function

type Shape = tuple[int, ...]
# Computes a number from a call's arguments.
type Formula = Callable[[Sequence[Any]], float]


@attrs.define(eq=False)
class Value:
    """The elements of an argument, a constant or an operation's result."""

    size: int


class Operand(NamedTuple):
    """A view of a value as a stack of matrices. Its start and its strides count elements."""

    value: Value
    start: int
    strides: Shape


class Operation(NamedTuple):
    """One step of a recording. `depth` is a product's inner length, and `weights` are a sum's."""

    op: int
    shape: Shape
    depth: int
    out: Value
    a: Operand
    b: Operand
    weights: tuple[Value, Value]


class _StandIn:
    """What a stand-in cannot do raises `TypeError`, so that nothing depends on unknown values."""

    __array_ufunc__ = None

    def refuse(self, *_: object, **__: object) -> Any:
        raise TypeError

    __bool__ = __eq__ = __array__ = refuse


def _formula(number: Any) -> Formula:
    if isinstance(number, _Number):
        return number.formula
    constant = float(number)
    return lambda _: constant


def _lazily(function: Callable[[float, float], float], *, swap: bool = False) -> Any:
    def method(self: _Number, other: object) -> Any:
        if isinstance(other, _Array):
            return NotImplemented
        a, b = map(_formula, (other, self) if swap else (self, other))
        return _Number(lambda arguments: function(a(arguments), b(arguments)))

    return method


class _Number(_StandIn):
    """Python does the arithmetic of numbers anew for each call, in its own precision."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    __add__ = __radd__ = _lazily(operator.add)
    __mul__ = __rmul__ = _lazily(operator.mul)
    __sub__, __rsub__ = _lazily(operator.sub), _lazily(operator.sub, swap=True)
    __truediv__, __rtruediv__ = _lazily(operator.truediv), _lazily(operator.truediv, swap=True)

    def __neg__(self) -> Any:
        return self * -1


class _Array(_StandIn):
    def __init__(self, recording: Recording, value: Value, whole: NDArray[np.uint8]) -> None:
        self.recording, self.value, self.whole, self.view = recording, value, whole, whole
        self.factors: tuple[_Array, Value] | None = None  # If it is an array times a number.

    @property
    def shape(self) -> Shape:
        return self.view.shape

    def viewed(self, view: NDArray[np.uint8]) -> _Array:
        if view.size and not np.may_share_memory(view, self.whole):
            raise TypeError
        other = _Array(self.recording, self.value, self.whole)
        other.view = view
        return other

    def __getitem__(self, index: Any) -> _Array:
        index = index if isinstance(index, tuple) else (index,)
        return self.viewed(self.view[index if ... in index else (*index, ...)])

    def __matmul__(self, other: _Array) -> _Array:
        return self.recording.record(PRODUCT, self, other)

    def __mul__(self, other: object) -> _Array:
        return self.recording.record(MULTIPLY, self, other)

    def __add__(self, other: object) -> _Array:
        return self.recording.record(ADD, self, other)

    __rmul__, __radd__ = __mul__, __add__
    # On real arrays these also change every view of the array, and every other name for it.
    __iadd__ = __isub__ = __imul__ = __imatmul__ = _StandIn.refuse

    def __neg__(self) -> _Array:
        return self * -1

    def __sub__(self, other: Any) -> _Array:
        return self.recording.record(ADD, self, -other)

    def __rsub__(self, other: object) -> _Array:
        return -self + other


class Recording:
    """What a function does to one leaf. It is also the `Algebra` that the function is given.

    Attributes:
        operations: In order.
        arguments: The value of each array, by its place among the traced arguments.
        results: A different operation writes each.
        numbers: The scalars that operations read.
        identities: An identity of width n is a view of 2·n − 1 elements, the middle one 1.
    """

    def __init__(self, function: Function, shapes: Sequence[Shape | None]) -> None:
        """Record a call, given each traced argument's shape or None for a number."""
        self.operations: list[Operation] = []
        self.numbers: dict[Value, Formula] = {}
        self.identities: list[Value] = []
        self._one = Value(1)
        self.numbers[self._one] = _formula(1)
        traced = [
            _Number(operator.itemgetter(n)) if shape is None else self._new((1, *shape))
            for n, shape in enumerate(shapes)
        ]
        self.arguments = {n: x.value for n, x in enumerate(traced) if isinstance(x, _Array)}
        given = iter(traced)
        found: Any = function.body(
            self, *[next(given) if each is TRACED else each for each in function.arguments]
        )
        if not isinstance(found, tuple):
            raise TypeError
        self.shapes = [each.shape for each in found]
        self.results: list[Value] = []
        for x in found:
            is_whole = x.view.flags.c_contiguous and x.view.size == x.value.size
            is_new = any(x.value is each.out for each in self.operations)
            is_own = is_whole and is_new and x.value not in self.results
            self.results.append(x.value if is_own else (x * 1).value)
        needed, operations, self.operations = set(self.results), self.operations, []
        for each in reversed(operations):
            if each.out in needed:
                needed |= {each.a.value, each.b.value}
                self.operations.insert(0, each)

    def _new(self, shape: Shape) -> _Array:
        return _Array(self, Value(math.prod(shape)), np.empty(shape, np.uint8))

    def record(self, op: int, a: _Array, b: Any) -> _Array:
        """Add an operation, and return its result."""
        if not isinstance(b, _Array):
            formula, b = _formula(b), self._new(())
            self.numbers[b.value] = formula
        weights = self._one, self._one
        if op == ADD:  # It scales its terms on the way, so they need not be made.
            (a, b), weights = zip(*(x.factors or (x, self._one) for x in (a, b)), strict=True)
        if op in (PRODUCT, SYMMETRIC):
            (*_, rows, depth), (*_, inner, columns) = a.shape, b.shape
            shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)
            sides = a.shape[-2:], b.shape[-2:]
            fits = depth == inner > 0 and (op == PRODUCT or rows == columns)
        else:
            shape, depth, fits = np.broadcast_shapes(a.shape, b.shape), 1, True
            sides = ((1, 1, *shape)[-2:],) * 2
        *outer, count, rows, columns = (1, 1, 1, *shape)
        if not fits or math.prod(outer) != 1 or 0 in shape:
            raise TypeError
        out, operands = self._new(shape), []
        for x, own in zip((a, b), sides, strict=True):
            strides = np.broadcast_to(x.view, (*outer, count, *own)).strides[-3:]
            operands.append(Operand(x.value, x.view.ctypes.data - x.whole.ctypes.data, strides))
        first, second = operands
        self.operations.append(
            Operation(op, (count, rows, columns), depth, out.value, first, second, weights)
        )
        if op == MULTIPLY and b.value in self.numbers:
            out.factors = a, b.value
        return out

    def reshape(self, x: _Array, shape: Shape) -> _Array:
        """As in `Algebra`."""
        if x.shape == shape:
            return x
        x = x if x.view.flags.c_contiguous else x * 1
        return x.viewed(x.view.reshape(shape))

    def moveaxis(self, x: _Array, source: int, destination: int) -> _Array:
        """As in `Algebra`."""
        return x.viewed(np.moveaxis(x.view, source, destination))

    def transpose(self, x: _Array) -> _Array:
        """As in `Algebra`."""
        return self.moveaxis(x, -1, -2)

    def symmetric_product(self, a: _Array, b: _Array) -> _Array:
        """As in `Algebra`."""
        return self.record(SYMMETRIC, a, b)

    def identity(self, like: _Array) -> _Array:
        """As in `Algebra`."""
        width = like.shape[-1]
        line = self._new((2 * width - 1,))
        self.identities.append(line.value)
        return line.viewed(np.lib.stride_tricks.sliding_window_view(line.view, width)[::-1])

    def bfloat16(self, x: _Array) -> _Array:
        """As in `Algebra` for NumPy: only these elements are rounded."""
        return self.record(ROUND, x, x)
