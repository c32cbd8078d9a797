"""Read a rule's move off its result, which subtracting two rounded parameters would lose.

A rule returns its parameter plus or minus some terms, perhaps scaled, perhaps in branches.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from typedopt.graph import node
from typedopt.graph.node import ONE, ZERO, Node, Scope
from typedopt.graph.tensor import Tensor

_SUMS = ("add", "subtract")
_INFINITY = node.constant(math.inf)


def _is_infinite(value: Node) -> Node:
    return node.recorded("equal", node.recorded("abs", value), _INFINITY)


def finite(param: Node) -> Node:
    """Return a parameter as rules see it: 0 where it is infinite, as a masked logit is."""
    return node.where(_is_infinite(param), ZERO, param)


def _factors(value: Node) -> tuple[Node, Node] | None:
    """Return the scalar and the array of a product of those."""
    if value.op == "multiply":
        scalar, array = sorted(value.args, key=lambda arg: arg.scope)
        if scalar.scope < array.scope == Scope.ELEMENT:
            return scalar, array
    return None


def _swapped(value: Node, old: Node, new: Node, *, scaled: bool) -> Node | None:
    """Return `value - old + new` without arithmetic on `old`, if `value` is `old` and some terms.

    With `scaled`, `new` is zero, and multiples of `old` count too.
    """
    if value is old:
        return new
    if value.op == "where":
        a, b = (_swapped(arg, old, new, scaled=scaled) for arg in value.args[1:])
        return a and b and node.where(value.args[0], a, b)
    if value.op in _SUMS:
        left, right = value.args
        if found := _swapped(left, old, new, scaled=scaled):
            return node.recorded(value.op, found, right)
        if value.op == "add" and (found := _swapped(right, old, new, scaled=scaled)):
            return node.recorded("add", left, found)
    factors = _factors(value) if scaled else None
    if factors and (found := _swapped(factors[1], old, new, scaled=scaled)):
        shrinkage = node.recorded("multiply", node.recorded("subtract", factors[0], ONE), old)
        rest = ZERO if found is ZERO else node.recorded("multiply", factors[0], found)
        return node.recorded("add", shrinkage, rest)
    return None


def is_moved(new: Node, old: Node) -> bool:
    """Tell whether a rule moves its parameter, as opposed to computing another."""
    return _swapped(new, old, ZERO, scaled=True) is not None


def with_infinities(value: Node, param: Node) -> Node:
    """Return a result for `finite(param)`, but infinite wherever the parameter was."""
    if found := _swapped(value, finite(param), param, scaled=False):
        return found
    if value.op == "where":
        test, a, b = value.args
        return node.where(test, with_infinities(a, param), with_infinities(b, param))
    # A sum, so that NaN shows.
    return node.where(_is_infinite(param), node.recorded("add", param, value), value)


def displacement(new: Node, old: Node) -> Node:
    """Return `new - old`, exactly if the expression allows."""
    if new.op == "where" and new is not old:
        test, a, b = new.args
        return node.where(test, displacement(a, old), displacement(b, old))
    found = _swapped(new, old, ZERO, scaled=False) or _swapped(new, old, ZERO, scaled=True)
    return found or node.recorded("subtract", new, old)


def addend(new: Node, old: Node, precision: float) -> Node:
    """Do as `displacement`, so that the rounded sum with `old` keeps any bound that clips `new`."""
    if new.op != "where" or new is old:
        return displacement(new, old)
    test, chosen, other = new.args
    move = addend(chosen, old, precision)
    if test.op == "less" and {*test.args} == {chosen, _unclipped(other)}:
        reached, inward = Tensor(old) + Tensor(move), precision * abs(Tensor(move))
        is_low = test.args[1] is chosen
        misses = reached < Tensor(chosen) if is_low else reached > Tensor(chosen)
        move = node.where(misses.node, (Tensor(move) + (inward if is_low else -inward)).node, move)
    return node.where(test, move, addend(other, old, precision))


def _unclipped(value: Node) -> Node:
    """Return a value without the bound that it is held to, if there is one."""
    test = value.args[0] if value.op == "where" else value
    return value.args[2] if test.op == "less" and {*test.args} == {*value.args[1:]} else value


def without_decay(move: Node, param: Node, grads: Collection[Node]) -> tuple[Node, Node]:
    """Split a displacement into its other terms, and those that are multiples of the parameter.

    What a rule has added to one of `grads` is an L2 penalty, and stays with the former.
    """

    def is_param(value: Node) -> bool:
        return _swapped(value, param, ZERO, scaled=False) is not None

    if (factors := _factors(move)) and is_param(factors[1]):
        return ZERO, move
    if factors:
        kept, parts = [factors[0]], [factors[1]]
    elif move.op == "where" and not is_param(move):
        kept, parts = [move.args[0]], list(move.args[1:])
    elif move.op in (*_SUMS, "negative") and not any(a in grads or is_param(a) for a in move.args):
        kept, parts = [], list(move.args)
    else:
        return move, ZERO
    rests, decays = zip(*(without_decay(part, param, grads) for part in parts), strict=True)
    if {*decays} == {ZERO}:
        return move, ZERO
    rest = ZERO if {*rests} == {ZERO} else node.recorded(move.op, *kept, *rests)
    return rest, node.recorded(move.op, *kept, *decays)
