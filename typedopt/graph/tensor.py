"""The symbolic value that a rule computes with."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, ClassVar, NoReturn, final

import numpy as np

from typedopt.errors import RuleError
from typedopt.graph import node
from typedopt.graph.node import Node

type Operand = Tensor | float


@final
class Tensor:
    """One leaf, or a scalar, inside a rule. Arithmetic on it is recorded, not computed.

    Comparisons give conditions, which combine with `&`, `|` and `~`, choose in
    `ops.where`, and count as 0 or 1 in arithmetic.
    """

    __slots__ = ("node",)
    __array_priority__: ClassVar[int] = 1000  # A NumPy scalar on the left defers to us.

    def __init__(self, expression: Node) -> None:
        self.node = expression

    def __repr__(self) -> str:
        return f"Tensor({self.node.op}, one value per {self.node.scope.name.lower()})"

    def __add__(self, other: Operand) -> Tensor:
        return arithmetic("add", self, other)

    def __radd__(self, other: float) -> Tensor:
        return arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return arithmetic("subtract", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return arithmetic("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return arithmetic("multiply", self, other)

    def __rmul__(self, other: float) -> Tensor:
        return arithmetic("multiply", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return arithmetic("divide", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return arithmetic("divide", other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return arithmetic("floor", self / other)

    def __rfloordiv__(self, other: float) -> Tensor:
        return Tensor(number(other)) // self

    def __rmod__(self, other: float) -> Tensor:
        return Tensor(number(other)) % self

    def __mod__(self, other: Operand) -> Tensor:
        return self - (self // other) * other

    def __pow__(self, other: Operand) -> Tensor:
        return arithmetic("power", self, other)

    def __rpow__(self, other: float) -> Tensor:
        return arithmetic("power", other, self)

    def __pos__(self) -> Tensor:
        return Tensor(number(self))

    def __neg__(self) -> Tensor:
        return arithmetic("negative", self)

    def __abs__(self) -> Tensor:
        return arithmetic("abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return arithmetic("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return arithmetic("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return arithmetic("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return arithmetic("less_equal", other, self)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return arithmetic("equal", self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return arithmetic("not_equal", self, other)

    def __hash__(self) -> int:
        return id(self)

    def __and__(self, other: Tensor | bool) -> Tensor:
        return Tensor(node.recorded("logical_and", condition(self), condition(other)))

    def __or__(self, other: Tensor | bool) -> Tensor:
        return Tensor(node.recorded("logical_or", condition(self), condition(other)))

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Tensor:
        return Tensor(node.recorded("logical_not", condition(self)))

    def __bool__(self) -> bool:
        raise RuleError(
            "a traced value has no truth value, so `if`, `and`, `or`, `not`, `min` and `max` "
            "cannot test it; use ops.where(condition, a, b), &, |, ~, ops.minimum or ops.maximum"
        )

    def __float__(self) -> float:
        raise RuleError(
            "a traced value is not a Python number; use typedopt.ops in place of `math` and `float`"
        )

    def __index__(self) -> int:
        raise RuleError(
            "a traced value is not a Python integer; a field that shapes the rule, such as the "
            "length of a loop, must be annotated as a plain `int`"
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise RuleError("a traced value is not an array; use typedopt.ops in place of NumPy")

    if not TYPE_CHECKING:  # A checker would take every attribute for granted.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"a traced value has no {name!r}; use typedopt.ops in place of an array's methods, "
                "and step.by_shape(function) for the leaf's shape"
            )


def number(value: object) -> Node:
    """Return the node for an operand of arithmetic."""
    if is_whole(value):
        raise RuleError("a slot with its own shape has no arithmetic; pass it to ops.on_arrays")
    return operand(value)


def is_whole(value: object) -> bool:
    """Tell whether a value is an array with a shape of its own."""
    return isinstance(value, Tensor) and value.node.scope is node.Scope.WHOLE


def operand(value: object) -> Node:
    """Return the node for a number, or for an array with a shape of its own."""
    if isinstance(value, Tensor):
        expression = value.node
        return node.where(expression, node.ONE, node.ZERO) if expression.boolean else expression
    if isinstance(value, numbers.Real):
        return node.constant(float(value))
    cure = "; unpack it, as in `(lr,) = step.values(self.lr)`" if isinstance(value, tuple) else ""
    raise RuleError(
        f"a rule computes with traced values and real numbers, but got {type(value).__name__}{cure}"
    )


def condition(value: object) -> Node:
    """Return the node for a condition."""
    if isinstance(value, Tensor) and value.node.boolean:
        return value.node
    if isinstance(value, bool | np.bool_):
        return node.TRUE if value else node.FALSE
    raise RuleError(f"expected a condition such as `x > 0`, but got {value!r}")


def arithmetic(op: str, *operands: Operand) -> Tensor:
    """Record an elementwise operation on numbers."""
    return Tensor(node.recorded(op, *map(number, operands)))
