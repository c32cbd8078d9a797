"""The vocabulary of rules, beyond Python's arithmetic and comparisons.

Elementwise functions also take plain numbers and then return plain numbers, so one formula
serves both inside and outside a rule. Every function passes NaN on.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeGuard, TypeVar, cast, overload

from typedopt.errors import RuleError
from typedopt.graph import context, node, noise
from typedopt.graph.node import Scope
from typedopt.graph.operations import compute
from typedopt.graph.tensor import Operand, Tensor, arithmetic, condition, number, operand
from typedopt.graph.variant import SIZE, TRACED, Buffer, Function, buffer_of

__all__ = [
    "all_finite",
    "clip",
    "cos",
    "exp",
    "expm1",
    "floor",
    "global_norm",
    "log",
    "log1p",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "norm",
    "normal",
    "on_arrays",
    "sign",
    "sin",
    "sqrt",
    "sum",
    "sum_squares",
    "tanh",
    "tree_max",
    "tree_sum",
    "uniform",
    "where",
]

T = TypeVar("T", Tensor, float)
type Axis = int | tuple[int, ...] | None


def _elementwise(op: str, *operands: Operand) -> Operand:
    if Tensor in map(type, operands):
        return arithmetic(op, *operands)
    return compute(op, *cast("tuple[float, ...]", operands))


def sqrt(x: T) -> T:
    """Return the square root."""
    return cast("T", _elementwise("sqrt", x))


def exp(x: T) -> T:
    """Return e to the power of `x`."""
    return cast("T", _elementwise("exp", x))


def log(x: T) -> T:
    """Return the natural logarithm."""
    return cast("T", _elementwise("log", x))


def expm1(x: T) -> T:
    """Return `exp(x) - 1`, accurately also for small `x`."""
    return cast("T", _elementwise("expm1", x))


def log1p(x: T) -> T:
    """Return `log(1 + x)`, accurately also for small `x`."""
    return cast("T", _elementwise("log1p", x))


def sin(x: T) -> T:
    """Return the sine of an angle in radians."""
    return cast("T", _elementwise("sin", x))


def cos(x: T) -> T:
    """Return the cosine of an angle in radians."""
    return cast("T", _elementwise("cos", x))


def tanh(x: T) -> T:
    """Return the hyperbolic tangent."""
    return cast("T", _elementwise("tanh", x))


def floor(x: T) -> T:
    """Round down to a whole number."""
    return cast("T", _elementwise("floor", x))


def sign(x: T) -> T:
    """Return -1, 0 or 1."""
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


@overload
def maximum(a: Tensor, b: Operand) -> Tensor: ...
@overload
def maximum(a: float, b: Tensor) -> Tensor: ...
@overload
def maximum(a: float, b: float) -> float: ...
def maximum(a: Operand, b: Operand) -> Operand:
    """Return the larger of two values."""
    return _elementwise("maximum", a, b)


@overload
def minimum(a: Tensor, b: Operand) -> Tensor: ...
@overload
def minimum(a: float, b: Tensor) -> Tensor: ...
@overload
def minimum(a: float, b: float) -> float: ...
def minimum(a: Operand, b: Operand) -> Operand:
    """Return the smaller of two values."""
    return _elementwise("minimum", a, b)


def clip(x: T, low: T | float, high: T | float) -> T:
    """Limit `x` to the interval from `low` to `high`."""
    return cast("T", _elementwise("minimum", _elementwise("maximum", x, low), high))


@overload
def where(test: Tensor, a: Operand, b: Operand) -> Tensor: ...
@overload
def where(test: bool, a: Tensor, b: Operand) -> Tensor: ...
@overload
def where(test: bool, a: float, b: Tensor) -> Tensor: ...
@overload
def where(test: bool, a: float, b: float) -> float: ...
def where(test: Tensor | bool, a: Operand, b: Operand) -> Operand:
    """Return `a` where `test` holds and `b` elsewhere.

    If `test` is a scalar this is a branch: memory that only the other side needs is neither
    read nor written.
    """
    if Tensor in map(type, (test, a, b)):
        return Tensor(node.recorded("where", condition(test), number(a), number(b)))
    return a if test else b


def _reduced(op: str, x: Tensor, axis: Axis, *, mean: bool = False) -> Tensor:
    if axis is not None:
        return Tensor(context.frame().along(op, number(x), axis, mean=mean))
    total = Tensor(context.frame().over_leaf(op, number(x)))
    return total / Tensor(SIZE) if mean else total


def sum(x: Tensor, axis: Axis = None) -> Tensor:
    """Add up the leaf's elements in float64, or those along some axes.

    Every reduction takes `axis`. Its result then broadcasts back along those axes.
    """
    return _reduced("sum", x, axis)


def mean(x: Tensor, axis: Axis = None) -> Tensor:
    """Return the mean of the leaf's elements."""
    return _reduced("sum", x, axis, mean=True)


def sum_squares(x: Tensor, axis: Axis = None) -> Tensor:
    """Add up the squares of the leaf's elements. Without `axis`, they are squared in float64."""
    return _reduced("sum_squares", x, axis)


def max(x: Tensor, axis: Axis = None) -> Tensor:
    """Return the leaf's largest element, or -inf if it is empty."""
    return _reduced("max", x, axis)


def min(x: Tensor, axis: Axis = None) -> Tensor:
    """Return the leaf's smallest element, or inf if it is empty."""
    return -max(-x, axis)


def norm(x: Tensor, axis: Axis = None) -> Tensor:
    """Return the Euclidean norm of the leaf's elements."""
    return sqrt(sum_squares(x, axis))


def _is_array(x: Operand) -> TypeGuard[Tensor]:
    return number(x).scope is Scope.ELEMENT


def tree_sum(x: Operand) -> Tensor:
    """Add up `x` over all the leaves that reach this optimizer with a gradient."""
    term = sum(x) if _is_array(x) else x
    return Tensor(context.frame().over_tree("tree_sum", number(term)))


def tree_max(x: Operand) -> Tensor:
    """Return the largest `x` of all the leaves that reach this optimizer with a gradient."""
    term = max(x) if _is_array(x) else x
    return Tensor(context.frame().over_tree("tree_max", number(term)))


def global_norm(x: Tensor) -> Tensor:
    """Return the Euclidean norm of all the leaves together."""
    return sqrt(tree_sum(sum_squares(x)))


def all_finite(x: Tensor) -> Tensor:
    """Return the condition that no element of any leaf is infinite or NaN."""
    return tree_sum(0 * x) == 0


def uniform(seed: Operand = 0) -> Tensor:
    """Return a random number in [0, 1) for each element.

    It is fixed by the seed, a whole number below 2**32, by the count of updates, the leaf's name
    and the element's index. Each call within a rule gives other numbers.
    """
    return Tensor(context.frame().uniform(number(seed)))


def normal(seed: Operand = 0) -> Tensor:
    """Return a standard normal number for each element, fixed as those of `uniform` are."""
    return Tensor(noise.normal(uniform(seed).node, uniform(seed).node))


def on_arrays(
    function: Callable[..., tuple[object, ...]],
    *arguments: Hashable,
    otherwise: tuple[Operand, ...] = (0.0,),
    when: Tensor | bool = True,
    batch_axes: int = 0,
) -> tuple[Tensor, ...]:
    """Run matrix work in the leaf's own array library, between two fused passes.

    Args:
        function: Takes an `Algebra` and then the arguments. It returns a tuple of arrays, and
            changes none that it is given.
        *arguments: Traced values arrive as arrays, or as numbers that are good for arithmetic
            alone. Anything else arrives as it is.
        otherwise: What each result is when the function is not called. If that is a slot from
            `shaped_like`, the result has its shape; if not, it broadcasts to the leaf's.
        when: A scalar condition for calling it.
        batch_axes: How many leading axes of the leaf list things that the function works on one
            by one. If the leaf is sharded only along these, each process gets just its own.
    """
    test, fallbacks = condition(when), [operand(each) for each in otherwise]
    if test.scope >= Scope.ELEMENT:
        raise RuleError("`when` must be a scalar condition, not one for each element")
    called = Function(
        function,
        tuple(TRACED if isinstance(each, Tensor) else each for each in arguments),
        tuple(_slot_of(each) if each.scope is Scope.WHOLE else None for each in fallbacks),
        batch_axes,
    )
    traced = [operand(each) for each in arguments if isinstance(each, Tensor)]
    call = context.frame().call(called, test, traced)
    results = [
        node.make(node.RESULT, Scope.WHOLE if slot else Scope.ELEMENT, call, payload=index)
        for index, slot in enumerate(called.results)
    ]
    pairs = zip(results, fallbacks, strict=True)
    return tuple(Tensor(node.where(call.args[0], result, old)) for result, old in pairs)


def _slot_of(whole: node.Node) -> Buffer:
    while whole.op == "where":
        whole = whole.args[2]
    return buffer_of(whole)
