"""Reductions along axes. Their results are elements like any others, constant along those axes.

Such a value is *reduced*, and back ends keep one copy of it. Axes are counted from the end.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, cast

from typedopt.graph import node
from typedopt.graph.node import Node, Scope
from typedopt.graph.variant import buffer_of

type Axes = frozenset[int]


class Along(NamedTuple):
    """The payload of `node.ALONG`.

    Attributes:
        op: One of `LEAF_REDUCTIONS`.
        axes: Those that it reduces.
        mean: Whether it divides by their lengths.
        of_reduced: Whether its operand is reduced along other axes, so that it needs no sweep.
    """

    op: str
    axes: Axes
    mean: bool
    of_reduced: bool


def along_of(each: Node) -> Along:
    """Return how a reduction along axes reduces."""
    return cast("Along", each.payload)


def _constant(each: Node, args: list[Axes]) -> Axes:
    if each.op == "read":
        return buffer_of(each).axes
    if each.op == node.ALONG:
        return along_of(each).axes | (args[0] if along_of(each).of_reduced else frozenset())
    arrays = [axes for arg, axes in zip(each.args, args, strict=True) if arg.scope is Scope.ELEMENT]
    return (
        frozenset.intersection(*arrays) if arrays and each.scope is Scope.ELEMENT else frozenset()
    )


def constant_axes(roots: Iterable[Node]) -> dict[Node, Axes]:
    """Return the axes along which each array among some expressions is reduced."""
    known: dict[Node, Axes] = {}
    node.fold(roots, _constant, known)
    return known


def reduced(op: str, operand: Node, axes: Axes, used: Node, *, mean: bool) -> Node:
    """Return a reduction along axes, which matters only if `used` holds."""
    if operand.scope is not Scope.ELEMENT:
        operand = node.make("multiply", Scope.ELEMENT, operand, node.ONE)
    if op == "sum" and operand.op == "multiply" and operand.args[0] is operand.args[1]:
        op, operand = "sum_squares", operand.args[0]  # An array library needs no temporary for it.
    others = constant_axes([operand])[operand]
    along = Along(op, axes, mean, bool(others) and not others & axes)
    return node.make(node.ALONG, Scope.ELEMENT, operand, used, payload=along)
