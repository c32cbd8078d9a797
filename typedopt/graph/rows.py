"""Prove that a step leaves alone the rows that a sparse gradient does not list."""

from __future__ import annotations

from collections.abc import Collection

from typedopt.graph import blocks, node, precision
from typedopt.graph.node import ZERO, Node, Scope
from typedopt.graph.variant import GRAD, LISTED, Variant, buffer_of


def only_listed_rows_matter(variant: Variant, zeros: Collection[Node], width: int) -> bool:
    """Tell whether an unlisted row neither changes nor adds to a reduction.

    Args:
        variant: A leaf's step.
        zeros: The hyperparameters that are zero for good.
        width: The elements of a row.
    """
    if variant.calls or variant.has_axes or (variant.has_blocks and width % blocks.LENGTH):
        return False
    gradients = [buffer.read() for buffer in variant.buffers if buffer.name in (GRAD, LISTED)]
    unlisted = dict.fromkeys([*gradients, *zeros], ZERO)
    variant_nodes = variant.nodes()
    node.fold(variant_nodes, _in_unlisted_rows, unlisted)
    return all(
        each.op != "max" and unlisted[each.args[0]] is ZERO
        for each in variant_nodes
        if each.op in node.LEAF_REDUCTIONS
    ) and all(
        unlisted[value] is buffer.read()
        for buffer, value in variant.outputs
        if buffer.scope is Scope.ELEMENT
    )


def _in_unlisted_rows(each: Node, args: list[Node]) -> Node:
    """Simplify as if every value were finite."""
    if (each.op == "multiply" and ZERO in args) or (each.op == "divide" and args[0] is ZERO):
        return ZERO
    if each.op == "equal" and args[0] is args[1]:
        return node.TRUE
    if each.op == precision.DITHER or each.op in precision.ROUNDINGS:
        is_exact = args[0].op == "read" and buffer_of(args[0]).dtype == "bfloat16"
        return args[0] if is_exact or args[0].op == blocks.DECODE else each
    if each.op in (blocks.TAINT, blocks.ENCODE, blocks.SCALE) and args[0].op == blocks.DECODE:
        codes, scales = args[0].args
        return {blocks.TAINT: args[0], blocks.ENCODE: codes, blocks.SCALE: scales}[each.op]
    return each if each.op in node.LEAF_REDUCTIONS else node.simplified(each, args)
