"""Rewrite a variant in terms of the operations that torch has for lists of tensors.

Each operation is a pass over memory, so a product and a sum become one wherever torch can do so.
It can only if the factor is the host's: a number that the hyperparameters alone decide.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from typedopt.graph import folding, moves, node, passes
from typedopt.graph.node import ONE, ZERO, Node, Scope
from typedopt.graph.operations import OPERATIONS
from typedopt.graph.variant import PARAM, Variant, buffer_of

LERP = "lerp"  # (a, b, s): a + s·(b − a)
ADD_SCALED = "add_scaled"  # (a, b, s): a + s·b
ADD_PRODUCT = "add_product"  # (a, b, c, s): a + s·b·c
ADD_QUOTIENT = "add_quotient"  # (a, b, c, s): a + s·b/c
CAST = "cast"  # Stored elements, in the dtype of the arithmetic.
FINITE = "finite"  # Zero in the place of an infinity.
SPREAD = "spread"  # A scalar, once for each element.

_SETTINGS = ("constant", "hyperparameter")
# Folding leaves only the hyperparameters that lie on the device.
_HOST = ("constant", folding.REAL, folding.INTEGER)
# Rounding 1 − c changes a decay of c by at most 3% if c is at least so many times the precision.
_LEAST_DECAY = 8


def _is_made_of(sources: Sequence[str], root: Node) -> bool:
    return root.scope < Scope.ELEMENT and all(
        each.op in sources or each.op in OPERATIONS for each in node.in_order([root])
    )


def _is_host(root: Node) -> bool:
    return _is_made_of(_HOST, root)


def _is_array(each: Node) -> bool:
    return each.scope is Scope.ELEMENT


def _make(op: str, *args: Node) -> Node:
    return node.make(op, Scope.ELEMENT, *args)


def _scaled(each: Node) -> tuple[Node, Node] | None:
    """Take apart the product of a scalar and an array."""
    if each.op != "multiply" or sum(map(_is_array, each.args)) != 1:
        return None
    a, b = each.args
    return (b, a) if _is_array(a) else (a, b)


def prepared(variant: Variant, replacements: Mapping[Node, Node]) -> Variant:
    """Replace some nodes, and find the forms that folding would make unrecognisable."""
    survived = set(passes.loop_nodes([x for each in variant.nodes() for x in _tamed(each)]))

    def visit(old: Node, args: list[Node]) -> Node:
        each = node.with_args(old, args)
        return (
            _average(each, survived)
            or _decay(each, variant.dtype)
            or _sign(each, variant.dtype)
            or each
        )

    return variant.rewritten(visit, replacements)


def _signed(each: Node) -> Node | None:
    """Return x, if a node is what `ops.sign` makes of an array x."""
    if each.op != "where" or each.args[2].op != "where" or not _is_array(x := each.args[2].args[2]):
        return None
    rest = node.where(node.apply("less", x, ZERO), node.constant(-1), x)
    return x if each is node.where(node.apply("less", ZERO, x), ONE, rest) else None


def _tamed(each: Node) -> Sequence[Node]:
    """List the arrays that may be infinite, though not NaN, without an operation showing it."""
    if x := _signed(each):
        return [x]
    found = each.args[1:] if each.op == "divide" else ()
    return list(filter(_is_array, each.args if each.op in ("maximum", "minimum") else found))


def _sign(each: Node, dtype: str) -> Node | None:
    """Magnify and clip. Lists have no choices, and their own sign hides a NaN."""
    if (x := _signed(each)) is None:
        return None
    huge = node.constant(2.0 ** (np.finfo(dtype).maxexp - 1))
    x = _make("multiply", _make("multiply", x, huge), huge)
    return _make("minimum", _make("maximum", x, node.constant(-1)), ONE)


def _average(each: Node, survived: Collection[Node]) -> Node | None:
    """Find β·a + (1 − β)·b. As a + (1 − β)·(b − a), an infinite a or parameter gives NaN."""
    first, second = map(_scaled, each.args) if each.op == "add" else (None, None)
    if not (first and second and _is_made_of(_SETTINGS, first[0])):
        return None
    reads = [buffer_of(n).name for n in passes.loop_nodes([each]) if n.op == "read"]
    if (
        PARAM in reads
        or first[1] in survived
        or second[0] is not node.apply("subtract", ONE, first[0])
    ):
        return None
    return _make(LERP, first[1], second[1], second[0])


def _decay(each: Node, dtype: str) -> Node | None:
    """Find θ − (move + c·θ). As (1 − c)·θ − move it needs no temporary, but loses a small c."""
    if each.op != "subtract" or each.args[1].op != "add":
        return None
    param, (move, decay) = each.args[0], each.args[1].args
    factor, decayed = _scaled(decay) or (ONE, ONE)
    if decayed not in (param, moves.finite(param)) or not _is_made_of(_SETTINGS, factor):
        return None
    least = node.constant(_LEAST_DECAY * float(np.finfo(dtype).eps))
    suits = node.both(node.apply("less", least, factor), node.apply("less", factor, ONE))
    shrunk = node.apply("multiply", param, node.apply("subtract", ONE, factor))
    return node.where(suits, node.apply("subtract", shrunk, move), each)


def _times_zero(each: Node) -> Node | None:
    """Return x, if a node is what folding makes of 0·x."""
    if each.op != "where" or each.args[1:] != (ZERO, node.constant(math.nan)):
        return None
    test = each.args[0]
    is_finite = test.op == "less" and test.args[1] is node.constant(math.inf)
    return test.args[0].args[0] if is_finite and test.args[0].op == "abs" else None


def checking_by_norms(variant: Variant) -> Variant:
    """Test a leaf for being finite in one pass, where its squares cannot overflow."""

    def visit(each: Node, args: list[Node]) -> Node:
        if each.op == "sum" and (x := _times_zero(args[0])):
            squares = node.make("sum_squares", Scope.LEAF, x, args[1])
            return node.make("multiply", Scope.LEAF, squares, ZERO)
        return node.with_args(each, args)

    return variant.rewritten(visit)


class _Term(NamedTuple):
    """What one operation can add to an array."""

    op: str
    arrays: tuple[Node, ...]
    factor: Node


class _Fusion:
    """Rewrites the elementwise part of some folded expressions."""

    def __init__(self, roots: Sequence[Node], dtype: str) -> None:
        self._dtype = dtype
        nodes = passes.loop_nodes(roots)
        self._uses = collections.Counter([*roots, *(arg for each in nodes for arg in each.args)])
        self._new = {arg: arg for each in nodes for arg in each.args if not _is_array(arg)}
        node.fold(nodes, self._rewritten, self._new)

    def array(self, each: Node) -> Node:
        """Return a rewritten node that has a value for each element."""
        return self._new[each] if _is_array(each) else _make(SPREAD, each)

    def _rewritten(self, each: Node, args: list[Node]) -> Node:
        op = each.op
        if op == "read":
            return each if buffer_of(each).dtype == self._dtype else _make(CAST, each)
        if op == LERP:
            a, b = map(self.array, each.args[:2])
            if _is_host(args[2]):
                return _make(op, a, b, args[2])
            return _make("add", a, _make("multiply", _make("subtract", b, a), args[2]))
        if op not in OPERATIONS:
            return node.with_args(each, [self.array(each.args[0]), *args[1:]])
        if x := _times_zero(each):
            return _make("multiply", self.array(x), ZERO)
        if op == "where" and each is moves.finite(each.args[-1]):
            return _make(FINITE, args[-1])
        if op in ("add", "subtract") and all(map(_is_array, args)):
            return self._sum(each) or node.with_args(each, args)
        if op == "subtract":  # Lists have no subtraction with a scalar on the device.
            a, b = args[0], node.apply("negative", args[1])
            return _make("add", *((a, b) if _is_array(a) else (b, a)))
        if op in ("add", "multiply", "maximum", "minimum") and not _is_array(args[0]):
            args.reverse()
        return node.with_args(each, args)

    def _sum(self, each: Node) -> Node | None:
        a, b = each.args
        if term := self._term(b):
            factor = node.apply("negative", term.factor) if each.op == "subtract" else term.factor
            return _make(term.op, self._new[a], *term.arrays, factor)
        term = self._term(a) if each.op == "add" else None
        return term and _make(term.op, self._new[b], *term.arrays, term.factor)

    def _peeled(self, each: Node, takes: Callable[[Node], bool] = _is_host) -> tuple[Node, Node]:
        """Take the scalar factors off a product that nothing else uses."""
        factor = ONE
        while self._uses[each] == 1 and (parts := _scaled(each)) and takes(parts[0]):
            factor, each = node.apply("multiply", factor, parts[0]), parts[1]
        return factor, each

    def _term(self, root: Node) -> _Term | None:
        factor, each = self._peeled(root)
        is_pair = each.op in ("multiply", "divide") and all(map(_is_array, each.args))
        if not is_pair or self._uses[each] > 1:
            return None if each is root else _Term(ADD_SCALED, (self._new[each],), factor)
        (inner, a), b = self._peeled(each.args[0]), each.args[1]
        factor, second = node.apply("multiply", factor, inner), self._new[b]
        if each.op == "multiply":
            return _Term(ADD_PRODUCT, (self._new[a], second), factor)
        if self._uses[b] == 1 and b.op != "read":
            # A divisor that is a temporary anyway takes the device's factors in place.
            rest, a = self._peeled(a, lambda _: True)
            second = second if rest is ONE else _make("divide", second, rest)
        return _Term(ADD_QUOTIENT, (self._new[a], second), factor)


def fused(roots: Sequence[Node], dtype: str) -> list[Node]:
    """Return folded expressions as arrays, in the fewest operations."""
    return list(map(_Fusion(roots, dtype).array, roots))
