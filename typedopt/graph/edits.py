"""Slots that follow what a user does to the weights between two steps, such as a projection.

Such a slot is stored as the point s from which it is s + k·(θ - s), for the parameter θ and a share
k. If θ comes back as it was left, so does the slot, and otherwise it has moved by k times the edit.
An average is then stored without its latest term.

A share above 1 magnifies every rounding error of s. Such a slot is kept as an offset from θ while
the rule runs, so that s is rounded only once, and in float32 that rounding is dithered.
"""

from __future__ import annotations

from typedopt.graph import moves, node
from typedopt.graph.node import Node
from typedopt.graph.tensor import Tensor, arithmetic

_GAP = 2.0**-8  # A share of 1 could not be undone, so it keeps this far away.
_GOLDEN = (
    5**0.5 - 1
) / 2  # The fractions of its multiples are spread evenly over any run of steps.


def followed(stored: Node, share: Node, param: Node) -> Node:
    """Return the value of a slot."""
    return (Tensor(stored) + Tensor(share) * (Tensor(param) - Tensor(stored))).node


def offset(value: Node, param: Node) -> Node:
    """Return `value - param`. A slot that `followed` gave is not rounded on the way."""
    if node.is_branch(value) and value is not param:
        return node.where(value.args[0], *(offset(each, param) for each in value.args[1:]))
    if value.op == "add" and value.args[1].op == "multiply":
        stored, share = value.args[0], value.args[1].args[0]
        if value is followed(stored, share, param):
            return ((1 - Tensor(share)) * (Tensor(stored) - Tensor(param))).node
    return moves.displacement(value, param)


def to_store(value: Node, share: Node, param: Node) -> tuple[Node, Node]:
    """Return the point and the share from which `followed` gives a value."""
    if value.op == "add" and value is followed(value.args[0], share, param):
        return value.args[0], share
    k = _invertible(share)
    return (Tensor(value) + k / (1 - k) * (Tensor(value) - Tensor(param))).node, k.node


def to_store_magnified(value: Node, share: Node, param: Node, noise: Node) -> tuple[Node, Node]:
    """Return what `to_store` does, for a share that may be well above 1."""
    k = _invertible(share)
    gap = 1 / (1 - k) * Tensor(moves.displacement(value, param))
    return (Tensor(param) + (gap + Tensor(noise))).node, k.node


def dither(near: Node, step: Node) -> Node:
    """Return up to half of float32's spacing at a number, so that a sum near it rounds evenly.

    It never reaches half, so a slot that has no cause to move stays.
    """
    turns, spacing = Tensor(step) * _GOLDEN, Tensor(near) - (1 - 2.0**-24) * Tensor(near)
    return (0.999 * (turns - arithmetic("floor", turns + 0.5)) * spacing).node


def _invertible(share: Node) -> Tensor:
    return Tensor(node.where((abs(1 - Tensor(share)) < _GAP).node, node.constant(1 - _GAP), share))
