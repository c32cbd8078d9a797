"""Prepare a step for a compiler that may have no float64 and that sees every operation.

What depends on hyperparameters alone is left to the host, in float64, and the branches that the
host can decide are dropped. Counts stay integers, since float32 stops counting at 2**24.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import cast

import attrs

from typedopt.graph import node
from typedopt.graph.node import FALSE, ONE, TRUE, ZERO, Node, Scope
from typedopt.graph.operations import OPERATIONS, compute
from typedopt.graph.variant import GRAD, PRESENT, Buffer, Variant, buffer_of

# An entry of the host's results, as a real number or as an integer.
REAL, INTEGER = "real", "integer"
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_KEEP_INTEGERS = ("add", "subtract", "maximum", "minimum", "negative", "abs", "where")


def is_integer(value: float) -> bool:
    """Tell whether a number is whole, and leaves room for a count beside it in an int32."""
    return abs(value) <= 2**30 and value % 1 == 0


def _is_zero(value: float) -> bool:
    return value == 0


def _is_positive(value: float) -> bool:
    return 0 < value < math.inf


def _is_period(value: float) -> bool:
    return value > 0 and is_integer(value)


def _computed(nodes: Sequence[Node], values: Sequence[float]) -> dict[Node, float]:
    """Evaluate the host's nodes, and those that they depend on."""

    def visit(each: Node, args: list[float]) -> float:
        if each.op == "hyperparameter":
            return values[cast("int", each.payload)]
        return compute(each.op, *args) if args else node.value_of(each)

    known: dict[Node, float] = {}
    node.fold(nodes, visit, known)
    return known


def _reads_gradient(root: Node) -> bool:
    return any(
        each.op in node.TREE_REDUCTIONS or (each.op == "read" and buffer_of(each).name == GRAD)
        for each in node.in_order([root])
    )


def _chained(variant: Variant) -> Iterator[tuple[Buffer, Node]]:
    """Yield the outputs. Those that change under one condition read each other's new values.

    XLA has a loop for each output, and copies an old array that another of them still reads.
    """
    choices = [v for _, v in variant.outputs if v.scope is Scope.ELEMENT and node.is_branch(v)]
    nodes = variant.nodes()
    # Reductions and calls stay as they are, or else they might be made twice.
    fixed = {n: n for n in nodes if n.scope is not Scope.ELEMENT or n.op not in OPERATIONS}
    given: dict[Node, dict[Node, Node]] = {}  # What stands for each value if a condition holds.
    chained = {}
    for each in sorted(choices, key=lambda each: nodes.index(each.args[1])):
        test, new, old = each.args
        known = given.setdefault(test, dict(fixed))
        chained[each] = node.with_args(each, (test, *node.fold([new], node.with_args, known), old))
        known[new] = fixed.get(new, chained[each])
    return ((buffer, chained.get(value, value)) for buffer, value in variant.outputs)


class Folding:
    """Variants rewritten for hyperparameters like some given ones.

    Attributes:
        variants: The new variant, for each old one and whether its leaf has a gradient.
        on_integers: The new operations whose operands are integers.
    """

    def __init__(
        self,
        variants: Collection[tuple[Variant, bool]],
        values: Sequence[float],
        unknown: Collection[int],
    ) -> None:
        """Rewrite variants. The entries of `values` that `unknown` lists are not the host's."""
        self._values = [math.nan if i in unknown else each for i, each in enumerate(values)]
        self._unknown = unknown
        self._host: set[Node] = set()
        self._inputs: dict[Node, int] = {}
        self._assumed: dict[tuple[Node, Callable[[float], bool]], bool] = {}
        self.on_integers: set[Node] = set()
        self.variants = {each: self._variant(*each) for each in variants}
        self._needed = [*self._inputs, *(each for each, _ in self._assumed)]

    def numbers(self, values: Sequence[float]) -> list[float] | None:
        """Return the host's results, or None if these values call for another folding."""
        known = _computed(self._needed, values)
        if any(test(known[each]) != answer for (each, test), answer in self._assumed.items()):
            return None
        return [known[each] for each in self._inputs]

    def _variant(self, variant: Variant, present: bool) -> Variant:
        new = variant.rewritten(
            lambda each, args: self._decided(self._rewritten(each, args)),
            {PRESENT: TRUE if present else FALSE},
        )
        outputs = tuple((buffer, self._given(value)) for buffer, value in _chained(new))
        terms = tuple((total, self._given(term)) for total, term in new.terms)
        return attrs.evolve(variant, outputs=outputs, terms=terms)

    def _is_host(self, each: Node) -> bool:
        if each.op == "hyperparameter":
            return each.payload not in self._unknown
        return each.scope is Scope.CONSTANT or each in self._host

    def _holds(self, each: Node, test: Callable[[float], bool]) -> bool:
        """Tell whether the host knows a value that passes a test, and from now on rely on it."""
        if not self._is_host(each):
            return False
        answer = test(_computed([each], self._values)[each])
        return self._assumed.setdefault((each, test), answer)

    def _decided(self, each: Node) -> Node:
        if each.boolean and self._is_host(each):
            return TRUE if self._holds(each, bool) else FALSE
        return ZERO if self._holds(each, _is_zero) else each

    def _on_host(self, each: Node) -> Node:
        self._host.add(each)
        return each

    def _given(self, each: Node, kind: str = REAL) -> Node:
        """Return a value as the compiled step reads it."""
        if each.scope is Scope.CONSTANT or not self._is_host(each):
            return each
        return node.make(kind, Scope.STEP, payload=self._inputs.setdefault(each, len(self._inputs)))

    def _is_count(self, each: Node) -> bool:
        if each.op == "read":
            return buffer_of(each).dtype == "int64"
        return each.op == INTEGER or (each in self.on_integers and not each.boolean)

    def _rewritten(self, old: Node, args: list[Node]) -> Node:
        op = old.op
        if not args:
            return old
        if op not in OPERATIONS:
            if op == node.CALL:  # An argument that had the leaf's shape must keep it.
                pairs = zip(args, old.args, strict=True)
                args = [
                    self._per_element(arg) if was.scope is Scope.ELEMENT else arg
                    for arg, was in pairs
                ]
            return node.make(op, old.scope, *map(self._given, args), payload=old.payload)
        if op == "where" and (args[0] in (TRUE, FALSE) or args[1] is args[2]):
            return node.where(*args)
        if op == "multiply" and ZERO in args:
            return self._times_zero(args[args[0] is ZERO], literal=ZERO in old.args)
        if all(map(self._is_host, args)):
            return self._on_host(node.apply(op, *args))
        if op == "subtract" and args[0] is ZERO and old.scope is Scope.ELEMENT:
            return node.apply("negative", args[1])
        return self._counted(op, args) or self._accurate(op, args) or self._apply(op, *args)

    def _apply(self, op: str, *args: Node) -> Node:
        return node.apply(op, *map(self._given, args))

    def _per_element(self, value: Node) -> Node:
        if value.scope is Scope.ELEMENT:
            return value
        return node.make("multiply", Scope.ELEMENT, self._given(value), ONE)

    def _times_zero(self, other: Node, *, literal: bool) -> Node:
        """Return 0 * other, which TensorFlow would take for 0 even where it is NaN."""
        if self._is_host(other):
            return self._on_host(node.apply("multiply", ZERO, other))
        if self._is_count(other) or not (literal or _reads_gradient(other)):
            return ZERO
        finite = node.apply("less", node.apply("abs", other), node.constant(math.inf))
        return node.where(finite, ZERO, node.constant(math.nan))

    def _counted(self, op: str, args: list[Node]) -> Node | None:
        """Return an operation on integers, if its result is then exact."""
        first = args[0]
        if op == "floor" and first.op == "divide" and first.scope < Scope.ELEMENT:
            return self._quotient(*first.args)
        numbers = [arg for arg in args if not arg.boolean]
        is_multiple = op == "multiply" and first.op == "floor_divide"  # It is part of `%`.
        if is_multiple and self._source(first.args[1]) is not args[1]:
            return None
        if not (is_multiple or op in _KEEP_INTEGERS or op in _COMPARISONS):
            return None
        if not any(map(self._is_count, numbers)) and {*numbers} != {ZERO, ONE}:
            return None
        if not all(self._is_count(arg) or self._holds(arg, is_integer) for arg in numbers):
            return None
        new = node.apply(op, *(self._given(arg, INTEGER) for arg in args))
        if new not in args:
            self.on_integers.add(new)
        return new

    def _source(self, each: Node) -> Node:
        """Undo `_given`."""
        return list(self._inputs)[cast("int", each.payload)] if each.op in (REAL, INTEGER) else each

    def _quotient(self, a: Node, b: Node) -> Node | None:
        """Divide and round down in one go. XLA multiplies by 1 / b, and 49 * (1 / 49) < 1."""
        if not self._holds(self._source(b), _is_period):
            return None
        if not self._is_count(a):
            return node.make("floor_divide", a.scope, a, b)
        new = node.make("floor_divide", a.scope, a, self._given(self._source(b), INTEGER))
        self.on_integers.add(new)
        return new

    def _accurate(self, op: str, args: list[Node]) -> Node | None:
        """Avoid rounding a base such as 0.9999 to float32, and subtracting its power from 1."""
        a, b = args[0], args[-1]
        if b.scope >= Scope.ELEMENT:
            return None
        if op == "power" and self._holds(a, _is_positive):
            logarithm = self._on_host(node.apply("log", a))
            return node.apply("exp", self._apply("multiply", b, logarithm))
        if op == "subtract" and a is ONE and b.op == "exp":
            return node.apply("negative", node.apply("expm1", *b.args))
        return None
