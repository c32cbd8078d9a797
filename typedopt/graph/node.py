"""Expression nodes. Equal expressions are one object, so `is` compares them."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import TypeVar

import attrs

from typedopt.graph.operations import OPERATIONS, compute
from typedopt.stubs import locks

T = TypeVar("T")


class Scope(enum.IntEnum):
    """What a value varies with. An expression has the widest scope of its operands."""

    CONSTANT = 0
    STEP = 1
    LEAF = 2
    ELEMENT = 3
    WHOLE = 4  # An array with a shape of its own, which kernels never see.


@attrs.frozen(eq=False, repr=False)
class Node:
    """One operation. `payload` tells apart the nodes that have no arguments."""

    op: str
    args: tuple[Node, ...]
    scope: Scope
    boolean: bool
    payload: Hashable

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.scope.name}, {self.payload!r})"


# Beside the elementwise `OPERATIONS`, there are reductions and calls.
# Over one leaf's elements. Their arguments are the operand and the condition under which
# the result is used.
LEAF_REDUCTIONS = ("sum", "sum_squares", "max")
# Over the leaves. They have no arguments: each kind of leaf lists its own term.
TREE_REDUCTIONS = ("tree_sum", "tree_max")
# Along some of its axes, with the same arguments. See `axes.py`.
ALONG = "along"
# A function of whole arrays, and one of its results. The first argument of a call is the
# condition under which it is made.
CALL, RESULT = "call", "result"

# Weak, since a call holds a user's function and whatever that refers to.
_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_making = locks.awaited_by_forks()


def make(
    op: str, scope: Scope, *args: Node, boolean: bool = False, payload: Hashable = None
) -> Node:
    """Return the one node with this description."""
    key = (op, scope, args, boolean, payload)
    with _making:
        return _nodes.get(key) or _nodes.setdefault(key, Node(op, args, scope, boolean, payload))


def constant(value: float) -> Node:
    """Return a literal number. Its text is the key, since NaN != NaN and -0.0 == 0.0."""
    return make("constant", Scope.CONSTANT, payload=repr(float(value)))


TRUE = make("constant", Scope.CONSTANT, boolean=True, payload="1.0")
FALSE = make("constant", Scope.CONSTANT, boolean=True, payload="0.0")
ZERO = constant(0)
ONE = constant(1)


def value_of(node: Node) -> float:
    """Return the value of a literal."""
    value = float(str(node.payload))
    return bool(value) if node.boolean else value


def recorded(op: str, *args: Node) -> Node:
    """Return an elementwise operation as it was written. Only literals are combined."""
    if op == "where" and args[0].scope is Scope.CONSTANT:
        return args[1] if args[0] is TRUE else args[2]
    scope, predicate = max(arg.scope for arg in args), OPERATIONS[op].predicate
    if scope is Scope.CONSTANT:
        value = compute(op, *map(value_of, args))
        return (TRUE if value else FALSE) if predicate else constant(value)
    return make(op, scope, *args, boolean=predicate)


def apply(op: str, *args: Node) -> Node:
    """Return an elementwise operation, simplified in ways that keep NaN and infinity."""
    if op == "where":
        return where(*args)
    return _simplified(op, args[0], args[-1]) or recorded(op, *args)


def _simplified(op: str, a: Node, b: Node) -> Node | None:
    if op in ("logical_and", "logical_or"):
        neutral, absorbing = (TRUE, FALSE) if op == "logical_and" else (FALSE, TRUE)
        if absorbing in (a, b):
            return absorbing
        if b is neutral or b is a or (a.op == op and b in a.args):
            return a
        if a is neutral or (b.op == op and a in b.args):
            return b
    elif op == "logical_not" and a.op == op:
        return a.args[0]
    elif (op in ("add", "subtract") and b is ZERO) or (op in ("multiply", "divide") and b is ONE):
        return a
    elif (op == "add" and a is ZERO) or (op == "multiply" and a is ONE):
        return b
    elif op == "power" and b.scope is Scope.CONSTANT:
        exponent = value_of(b)
        if exponent == 0.5:
            return apply("sqrt", a)
        if exponent in (1, 2, 3, 4):
            lower = ONE if exponent == 1 else apply("power", a, constant(exponent - 1))
            return apply("multiply", lower, a)
    return None


def where(condition: Node, a: Node, b: Node) -> Node:
    """Return `a` where the condition holds and `b` elsewhere."""
    if a.op == "where" and a.args[0] is condition:
        a = a.args[1]
    if b.op == "where" and b.args[0] is condition:
        b = b.args[2]
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if a.boolean:
        return either(both(condition, a), both(negate(condition), b))
    return make("where", max(condition.scope, a.scope, b.scope), condition, a, b)


def both(a: Node, b: Node) -> Node:
    """Return the conjunction of two conditions."""
    return apply("logical_and", a, b)


def conjuncts(condition: Node) -> list[Node]:
    """List the conditions that must all hold for one to hold."""
    found = in_order([condition], lambda each: each.op == "logical_and")
    return [each for each in found if each.op != "logical_and"]


def either(a: Node, b: Node) -> Node:
    """Return the disjunction of two conditions."""
    return apply("logical_or", a, b)


def negate(a: Node) -> Node:
    """Return the opposite of a condition."""
    return apply("logical_not", a)


def is_max(op: str) -> bool:
    """Tell whether a reduction takes the largest value, as opposed to a sum."""
    return op.endswith("max")


def is_branch(node: Node) -> bool:
    """Tell whether a node chooses between two values once for a whole leaf."""
    return node.op == "where" and node.args[0].scope is not Scope.ELEMENT


def changes(value: Node, old: Node) -> Node:
    """Return the scalar condition without which `value` is just `old`."""
    if value is old or not is_branch(value):
        return FALSE if value is old else TRUE
    test, a, b = value.args
    return where(test, changes(a, old), changes(b, old))


def taken(value: Node, test: Node) -> Node:
    """Return a value as it is where a condition holds, if it is a choice by that condition."""
    return value.args[1] if value.op == "where" and value.args[0] is test else value


def if_changed(value: Node, old: Node) -> Node:
    """Drop the outer branches in which a value is just the old one."""
    while is_branch(value) and value.args[2] is old:
        value = value.args[1]
    return value


def with_args(node: Node, args: Iterable[Node]) -> Node:
    """Return the same operation on other arguments, unsimplified."""
    return make(node.op, node.scope, *args, boolean=node.boolean, payload=node.payload)


def simplified(node: Node, args: Sequence[Node]) -> Node:
    """Return the same operation on other arguments, simplified if it is elementwise."""
    return apply(node.op, *args) if node.op in OPERATIONS else with_args(node, args)


def fold(
    roots: Iterable[Node], visit: Callable[[Node, list[T]], T], known: MutableMapping[Node, T]
) -> list[T]:
    """Give each node a value from those of its arguments, and return the roots'.

    Every rewrite and every evaluation of a graph is this walk. It does not go below the nodes
    that are in `known`, and adds the others.
    """
    roots = list(roots)
    for each in in_order(roots, lambda each: each not in known):
        if each not in known:
            known[each] = visit(each, [known[arg] for arg in each.args])
    return [known[root] for root in roots]


def in_order(roots: Iterable[Node], descend: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """List the nodes that `roots` depend on, each once and after its arguments."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded or not descend(node):
            ordered[node] = None
        elif node not in ordered:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(ordered)
