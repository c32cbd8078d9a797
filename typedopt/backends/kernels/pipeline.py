"""Cut a long loop body into legs that work on different vectors at once.

A processor looks only so far ahead. Converting narrow types makes a chain of operations so long
that it never sees the next vector's, and waits for each result in turn.
"""

from __future__ import annotations

from collections.abc import Sequence

from typedopt.graph import blocks, precision
from typedopt.graph.node import Node

_LEG = 30  # In cycles, roughly, as are these.
_LATENCIES = {"sqrt": 16, "divide": 12, blocks.DECODE: 30, blocks.SCALE: 30, blocks.ENCODE: 20}
_LATENCIES |= dict.fromkeys([precision.DITHER, *precision.ROUNDINGS], 8)
_USUAL = 3


def is_source(each: Node) -> bool:
    """Tell whether each leg that needs a value should make it anew, rather than be handed it."""
    return each.op in ("read", precision.NOISE)


def legs(body: Sequence[Node]) -> list[list[Node]]:
    """Return the nodes of each leg, in order. Each is computed as late as it can be."""
    left = dict.fromkeys(body, 0)  # From its result to the end of the body.
    for each in reversed(body):
        for arg in left.keys() & each.args:
            left[arg] = max(left[arg], left[each] + _LATENCIES.get(each.op, _USUAL))
    longest = max(left.values(), default=0) + 1
    count = max(round(longest / _LEG), 1)
    found: list[list[Node]] = [[] for _ in range(count)]
    for each in body:
        found[-1 - left[each] * count // longest].append(each)
    return [[each for each in leg if not is_source(each)] for leg in found]
