"""Cut a step into stages, where the host must act between its sweeps.

The host calls functions on whole arrays, and adds up the reductions of sharded leaves. Each
stage is an ordinary step. Only the last writes to the state and the parameter; the others are
one sweep that writes temporaries, so an error on the way changes nothing. A job of many
leaves is first divided by `engine.portions`.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import attrs

from typedopt.graph import node
from typedopt.graph.node import LEAF_REDUCTIONS, Node, Scope, conjuncts
from typedopt.graph.passes import Timing
from typedopt.graph.variant import (
    GRAD,
    LISTED,
    PRESENT,
    SIZE,
    Buffer,
    Function,
    Variant,
    buffer_of,
    function_of,
)

_TOTAL = "known_total"


class HostCall(NamedTuple):
    """A call whose conditions and arguments only read buffers, or choose between them.

    Attributes:
        function: What is called.
        conditions: What must all hold for it to be called.
        guards: More such conditions, which test the whole tree's gradient and seldom fail. Since
            the results of a needless call are not used, the host need not wait to learn them.
        arguments: The traced arguments.
        results: Where the results go.
    """

    function: Function
    conditions: tuple[Node, ...]
    guards: tuple[Node, ...]
    arguments: tuple[Node, ...]
    results: tuple[Buffer, ...]


@attrs.frozen
class Stage:
    """One variant's part of a stage.

    Attributes:
        variant: The kernel's work.
        reductions: The temporaries that then hold reductions, and whether each is a maximum.
        calls: What the host calls after that.
        wholes: In the last stage, the new values of the slots with their own shapes.
    """

    variant: Variant
    reductions: dict[Buffer, bool]
    calls: tuple[HostCall, ...]
    wholes: tuple[tuple[Buffer, Node], ...]


def counting_its_size(variant: Variant) -> Variant:
    """Make the leaf's size a reduction, so that a shard gets the size of the whole leaf."""
    return _substituted(variant, {SIZE: node.make("sum", Scope.LEAF, node.ONE, node.TRUE)})


def _substituted(variant: Variant, replacements: dict[Node, Node]) -> Variant:
    return variant.rewritten(node.with_args, replacements)


def cut(variants: tuple[Variant, ...], *, sharded: bool = False) -> dict[Variant, list[Stage]]:
    """Arrange the variants of one step into stages that they all share."""
    time = Timing(variants)
    nodes = [each for variant in variants for each in variant.nodes()]
    # The host must have a test before the last stage, to choose a whole slot's value by it.
    times = [time(each.args[0]).sweeps + 1 for each in nodes if _chooses_whole(each)]
    times += [time(each).sweeps for each in nodes if sharded or each.op == node.CALL]
    last = max(times, default=0)
    return {variant: _Cutter(variant, time).stages(last) for variant in variants}


def total_buffer(number: int) -> Buffer:
    """Return the buffer for a reduction over the tree that is made before the step."""
    return Buffer(f"{_TOTAL}{number}", Scope.STEP, "float64")


def _is_guard(condition: Node) -> bool:
    return any(
        each.op in node.TREE_REDUCTIONS
        or (each.op == "read" and buffer_of(each).name.startswith(_TOTAL))
        for each in node.in_order([condition])
    )


def _chooses_whole(each: Node) -> bool:
    return each.op == "where" and each.scope is Scope.WHOLE


class _Cutter:
    def __init__(self, variant: Variant, time: Timing) -> None:
        self.variant = variant
        self.time = time
        self.kept: dict[Node, Node] = {}  # What earlier stages left in temporaries.
        self.tests: dict[Node, Node] = {}  # Conditions in temporaries, for the host alone.
        self.outputs: dict[Buffer, Node] = {}
        self.exported: dict[tuple[Node, Node], Node] = {}
        self.temporaries = 0

    def stages(self, last: int) -> list[Stage]:
        stages = [self.stage(index) for index in range(last)]
        ordinary = tuple(out for out in self.variant.outputs if out[0].scope is not Scope.WHOLE)
        final = _substituted(attrs.evolve(self.variant, outputs=ordinary), self.kept)
        wholes = [(b, self.on_host(v)) for b, v in self.variant.outputs if b.scope is Scope.WHOLE]
        return [*stages, Stage(final, {}, (), tuple(wholes))]

    def stage(self, index: int) -> Stage:
        self.outputs, self.exported = {}, {}
        nodes, time = self.variant.nodes(), self.time
        due = [each for each in nodes if time(each).sweeps == index + 1]
        tests = [each.args[0] for each in nodes if _chooses_whole(each)]
        found: dict[Node, Node] = {}
        self.tests |= {test: self.export(test) for test in tests if time(test).sweeps == index}
        reductions = {}
        for each in due:
            if each.op in LEAF_REDUCTIONS:
                used = time.known_part(each.args[1], index)
                found[each] = self.export(node.make(each.op, Scope.LEAF, each.args[0], used))
                reductions[buffer_of(found[each])] = each.op == "max"
        calls = {each: self.call(each) for each in due if each.op == node.CALL}
        for each in due:
            if each.op == node.RESULT:
                found[each] = calls[each.args[0]].results[cast("int", each.payload)].read()
        terms = tuple(term for term in self.variant.terms if time(term[0]).sweeps <= index)
        work = attrs.evolve(self.variant, outputs=tuple(self.outputs.items()), terms=terms)
        work = _substituted(work, self.kept)
        self.kept |= found
        return Stage(work, reductions, tuple(calls.values()), ())

    def temporary(self, scope: Scope) -> Buffer:
        self.temporaries += 1
        dtype = self.variant.dtype if scope >= Scope.ELEMENT else "float64"
        return Buffer(f"temporary{self.temporaries}", scope, dtype)

    def export(self, value: Node, needed: Node = node.TRUE) -> Node:
        """Return a read of a buffer in which the host will find a value."""
        if value.scope is Scope.WHOLE:
            return self.on_host(value)
        if value is PRESENT or value.op in ("constant", "hyperparameter"):
            return value  # The host knows it already.
        stored = self.kept.get(value, value)
        if value.scope is Scope.ELEMENT and stored.op == "read":
            is_gradient = buffer_of(stored).name in (GRAD, LISTED)
            if not is_gradient or (not self.variant.sparse and PRESENT in conjuncts(needed)):
                return stored
        if (value, needed) not in self.exported:
            buffer = self.temporary(max(value.scope, Scope.LEAF))
            number = node.where(value, node.ONE, node.ZERO) if value.boolean else value
            is_array = value.scope is Scope.ELEMENT
            self.outputs[buffer] = node.where(needed, number, buffer.read()) if is_array else number
            self.exported[value, needed] = buffer.read()
        return self.exported[value, needed]

    def on_host(self, whole: Node) -> Node:
        if whole.op != "where":
            return self.kept.get(whole, whole)
        test, *choices = whole.args
        return node.make("where", Scope.WHOLE, self.tests[test], *map(self.on_host, choices))

    def call(self, call: Node) -> HostCall:
        function, (condition, *arguments) = function_of(call), call.args
        return HostCall(
            function,
            tuple(self.export(each) for each in conjuncts(condition) if not _is_guard(each)),
            tuple(self.export(each) for each in conjuncts(condition) if _is_guard(each)),
            tuple(self.export(each, condition) for each in arguments),
            tuple(self.temporary(Scope.WHOLE if b else Scope.ELEMENT) for b in function.results),
        )
