"""Put a sweep's operations in order, and find those that can overwrite an operand."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import NamedTuple

from typedopt.backends.foreach import rewriting
from typedopt.graph import node, noise, passes, precision
from typedopt.graph.node import Node, Scope
from typedopt.graph.operations import OPERATIONS
from typedopt.graph.variant import Buffer, buffer_of

_EITHER_WAY = ("add", "multiply", "maximum", "minimum")
_ACCUMULATING = (
    rewriting.LERP,
    rewriting.ADD_SCALED,
    rewriting.ADD_PRODUCT,
    rewriting.ADD_QUOTIENT,
)
# The further temporaries that the array back end's formula for an operation holds.
_INSIDE = {precision.DITHER: 10, precision.NOISE: 3, noise.SCRAMBLE: 6}
_INSIDE |= dict.fromkeys(precision.ROUNDINGS, 1)


class Instruction(NamedTuple):
    """One operation on a bundle of leaves.

    Attributes:
        result: A node to compute, or where the one argument goes: a buffer or a reduction.
        args: Its operands.
        overwrites: The operand whose memory it may use, if any.
        frees: The operands that nothing needs afterwards.
    """

    result: Node | Buffer
    args: tuple[Node, ...]
    overwrites: Node | None
    frees: tuple[Node, ...]


def _is_stored(each: Node) -> bool:
    return each.op == "read" and buffer_of(each) not in precision.POSITIONS


def _candidates(each: Node) -> list[Node]:
    """List the operands that an operation could overwrite."""
    if each.boolean or not (each.op in OPERATIONS or each.op in _ACCUMULATING):
        return []
    args = each.args[::-1] if each.op == "where" else each.args
    args = args if each.op in (*_EITHER_WAY, "where") else args[:1]
    return [arg for arg in args if arg.scope is Scope.ELEMENT and not arg.boolean]


class Routine:
    """The instructions of one sweep.

    Args:
        sinks: What goes to each buffer or reduction.
        dtype: The precision of the arithmetic.

    Attributes:
        instructions: The work, in order.
        scalars: The scalars that it reads.
        stored: The buffers that it writes.
        reads: The number of buffers that it reads.
        temporaries: The most arrays of a leaf's size that it holds at once.
    """

    def __init__(self, sinks: Mapping[Buffer | Node, Node], dtype: str) -> None:
        self.dtype = dtype
        self.stored = [sink for sink in sinks if isinstance(sink, Buffer)]
        values = map(self._apart, rewriting.fused(list(sinks.values()), dtype))
        waiting = dict(zip(sinks, values, strict=True))
        nodes = passes.loop_nodes(list(waiting.values()))
        operands = [arg for each in nodes for arg in each.args]
        self.scalars = [arg for arg in dict.fromkeys(operands) if arg.scope < Scope.ELEMENT]
        self.reads = sum(each.op == "read" for each in nodes)
        self.instructions: list[Instruction] = []
        self.temporaries = 0
        self._uses = collections.Counter([*operands, *waiting.values()])
        # The buffer that a node's value is on its way to, and the one that it lies in.
        self._bound = {value: sink for sink, value in waiting.items() if isinstance(sink, Buffer)}
        for each in reversed(nodes):
            for arg in _candidates(each) if each in self._bound else ():
                self._bound.setdefault(arg, self._bound[each])
        self._homes = {each: buffer_of(each) for each in nodes if _is_stored(each)}
        self._held: set[Node] = set()
        for each in nodes:
            self._compute(each)
            for sink, value in list(waiting.items()):
                if value in self._held and self._is_free(sink, value):
                    if isinstance(sink, Node) and sink.op == "sum":  # It takes a copy.
                        self._note(1)
                    self._add(sink, (waiting.pop(sink),))
        assert not waiting

    def _apart(self, value: Node) -> Node:
        """Copy a value that lies in a buffer which is about to change, as when slots swap."""
        is_at_risk = value.op == "read" and buffer_of(value) in self.stored
        return node.make("multiply", Scope.ELEMENT, value, node.ONE) if is_at_risk else value

    def _is_free(self, sink: Buffer | Node, value: Node) -> bool:
        others = (each for each, home in self._homes.items() if home == sink and each is not value)
        return not any(self._uses[each] for each in others)

    def _compute(self, each: Node) -> None:
        last = [arg for arg in _candidates(each) if self._uses[arg] == each.args.count(arg)]
        in_place = [arg for arg in last if self._homes.get(arg, ()) == self._bound.get(each)]
        spare = next(iter(in_place or [arg for arg in last if arg not in self._homes]), None)
        if spare in self._homes:
            self._homes[each] = self._homes[spare]
        self._held.add(each)
        self._note(_INSIDE.get(each.op, 0) - (spare is not None and spare not in self._homes))
        swaps = each.op in _EITHER_WAY and spare is each.args[1]
        self._add(each, each.args[::-1] if swaps else each.args, spare)

    def _note(self, more: int) -> None:
        self.temporaries = max(self.temporaries, len(self._held - self._homes.keys()) + more)

    def _add(
        self, result: Node | Buffer, args: tuple[Node, ...], spare: Node | None = None
    ) -> None:
        self._uses.subtract(args)
        frees = tuple(arg for arg in set(args) & self._held if not self._uses[arg])
        self._held.difference_update(frees)
        self.instructions.append(Instruction(result, args, spare, frees))
