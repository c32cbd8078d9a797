"""Prove that a step leaves alone a leaf that has no gradient."""

from __future__ import annotations

from collections.abc import Iterable

from typedopt.graph import node, passes
from typedopt.graph.node import FALSE, Node
from typedopt.graph.variant import FRESH, PRESENT, Buffer, Variant


def _is_never(condition: Node) -> bool:
    """Tell whether a condition is false in a step in place with no gradient."""
    return node.fold([condition], node.simplified, {PRESENT: FALSE, FRESH: FALSE})[0] is FALSE


def unchanged(variant: Variant) -> set[Buffer]:
    """Return the outputs that keep their values."""
    return {b for b, value in variant.outputs if _is_never(node.changes(value, b.read()))}


def is_unswept(phases: Iterable[passes.Phase]) -> bool:
    """Tell whether no element is so much as read."""
    return all(_is_never(each.needed) for each in phases if isinstance(each, passes.Sweep))
