"""Cut a traced step into the fewest passes over memory that its reductions allow.

A step alternates between two kinds of phase. A `Sweep` visits every element, in parallel. A
`Tally` visits every leaf, in order, to add up scalars. A variant stores elements only in its
last sweep and recomputes what it needs until then, so no phase needs a temporary, and every
phase sees the state as it was before the step.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from typedopt.errors import RuleError
from typedopt.graph import node
from typedopt.graph.axes import along_of
from typedopt.graph.grid import LINE
from typedopt.graph.node import FALSE, LEAF_REDUCTIONS, TREE_REDUCTIONS, TRUE, Node, Scope
from typedopt.graph.variant import FRESH, GRAD, PRESENT, Buffer, Variant, buffer_of


class Store(NamedTuple):
    """Write `value` to `buffer` if `needed` holds."""

    buffer: Buffer
    value: Node
    needed: Node


@attrs.frozen
class Sweep:
    """One variant's work in a pass over the elements.

    Attributes:
        loads: Each "read" node, and the condition without which zeros will do for it.
        reductions: The leaf reductions to accumulate.
        stores: The elements to write.
        needed: The condition without which the pass can be skipped.
    """

    loads: tuple[tuple[Node, Node], ...]
    reductions: tuple[Node, ...]
    stores: tuple[Store, ...]
    needed: Node


@attrs.frozen
class Tally:
    """One variant's work in a pass over the leaves.

    Attributes:
        finish: The leaf reductions of the preceding sweep, whose parts are to be combined.
        terms: Each tree reduction, and the term to add to it.
        stores: The scalars and reduced slots to write. Only the last phase has any.
        lines: The reduced values to compute for later phases. See `grid.py`.
    """

    finish: tuple[Node, ...]
    terms: tuple[tuple[Node, Node], ...]
    stores: tuple[Store, ...]
    lines: tuple[Node, ...] = ()


type Phase = Sweep | Tally


@attrs.frozen
class Passes:
    """A whole step.

    Attributes:
        sweeps: For each phase, whether it is a sweep.
        phases: For each variant, its work in each phase.
        totals: The tree reductions.
    """

    sweeps: tuple[bool, ...]
    phases: dict[Variant, tuple[Phase, ...]]
    totals: tuple[Node, ...]


class _Time(NamedTuple):
    """When a value is known: after so many sweeps, and so many tallies since the last one."""

    sweeps: int
    tallies: int


class Timing:
    """Finds when each node of a step is known."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._terms: dict[Node, list[Node]] = {}
        for variant in variants:
            for total, term in variant.terms:
                self._terms.setdefault(total, []).append(term)
        self._known: dict[Node, _Time] = {}

    def __call__(self, root: Node) -> _Time:
        """Return when a value is known."""
        return node.fold([root], self._find, self._known)[0]

    def _find(self, each: Node, args: list[_Time]) -> _Time:
        if each.op in LEAF_REDUCTIONS or (each.op == node.ALONG and not along_of(each).of_reduced):
            return _Time(args[0].sweeps + 1, 0)
        if each.op == node.CALL:
            return _Time(max(args).sweeps + 1, 0)
        if each.op in TREE_REDUCTIONS:
            last = max(map(self, self._terms[each]))
            return _Time(last.sweeps, last.tallies + 1)
        return max(args, default=_Time(0, 0))

    def known_part(self, condition: Node, sweep: int) -> Node:
        """Weaken a condition to what can be tested at the start of a sweep."""
        if self(condition).sweeps <= sweep:
            return condition
        if condition.op == "logical_and":
            return node.both(*(self.known_part(arg, sweep) for arg in condition.args))
        return TRUE


@functools.lru_cache(maxsize=256)
def cut(variants: tuple[Variant, ...]) -> Passes:
    """Arrange the variants of one step into phases that they all share."""
    time = Timing(variants)
    reductions = {v: [each for each in v.nodes() if each.op in LEAF_REDUCTIONS] for v in variants}
    lines = {v: [each for each in v.nodes() if each.op == LINE] for v in variants}
    last_sweep = {
        v: max(
            [time(value).sweeps for buffer, value in v.outputs if _is_swept(buffer)]
            + [time(each).sweeps - 1 for each in reductions[v]],
            default=0,
        )
        for v in variants
    }
    totals = tuple(dict.fromkeys(total for v in variants for total, _ in v.terms))
    sweep_count = max(last_sweep.values()) + 1

    def finished(v: Variant, sweeps: int) -> tuple[Node, ...]:
        return tuple(each for each in reductions[v] if time(each).sweeps == sweeps)

    def tally(v: Variant, now: _Time) -> Tally:
        due = _Time(now.sweeps, now.tallies + 1)
        terms = tuple((total, term) for total, term in v.terms if time(total) == due)
        ready = tuple(each for each in lines[v] if time(each) == now)
        return Tally(() if now.tallies else finished(v, now.sweeps), terms, (), ready)

    def sweep(v: Variant, index: int) -> Sweep:
        stores = _stores(v, elements=True) if index == last_sweep[v] else ()
        due = {each: time.known_part(each.args[1], index) for each in finished(v, index + 1)}
        return _sweep(due, stores)

    rows: list[list[Phase]] = []
    for index in range(sweep_count + 1):
        waits = [time(total).tallies for total in totals if time(total).sweeps == index]
        times = [time(each) for v in variants for each in lines[v]]
        waits += [each.tallies + 1 for each in times if each.sweeps == index]
        rounds = max(waits, default=int(any(finished(v, index) for v in variants)))
        rows += [[tally(v, _Time(index, turn)) for v in variants] for turn in range(rounds)]
        if index < sweep_count:
            rows.append([sweep(v, index) for v in variants])
    rows.append([Tally((), (), _stores(v, elements=False)) for v in variants])
    return Passes(
        sweeps=tuple(isinstance(row[0], Sweep) for row in rows),
        phases=dict(zip(variants, zip(*rows, strict=True), strict=True)),
        totals=totals,
    )


def _is_swept(buffer: Buffer) -> bool:
    return buffer.scope is Scope.ELEMENT and not buffer.axes


def _stores(variant: Variant, *, elements: bool) -> tuple[Store, ...]:
    stores = []
    for buffer, value in variant.outputs:
        if value.scope > buffer.scope:
            raise RuleError(f"{buffer.name} is a scalar, but was given a value per element")
        if elements and _is_swept(buffer):
            old = buffer.read()
            stores.append(Store(buffer, value, node.either(FRESH, node.changes(value, old))))
        elif not elements and not _is_swept(buffer):
            stores.append(Store(buffer, value, TRUE))
    return tuple(stores)


def _sweep(reductions: dict[Node, Node], stores: tuple[Store, ...]) -> Sweep:
    """Work back from the results to the condition under which each input matters."""
    roots = [(each.args[0], needed) for each, needed in reductions.items()]
    roots += [(store.value, store.needed) for store in stores]
    demand: dict[Node, Node] = {}

    def want(value: Node, needed: Node) -> None:
        demand[value] = node.either(demand.get(value, FALSE), needed)

    for value, needed in roots:
        want(value, needed)
    loads = []
    for each in reversed(loop_nodes([value for value, _ in roots])):
        needed = demand[each]
        if each.op == "read":
            absent = buffer_of(each).name == GRAD
            loads.append((each, node.both(needed, PRESENT) if absent else needed))
        elif node.is_branch(each):
            test, a, b = each.args
            want(a, node.both(needed, test))
            want(b, node.both(needed, node.negate(test)))
        else:
            for arg in each.args:
                want(arg, needed)
    anything = functools.reduce(node.either, (needed for _, needed in roots), FALSE)
    return Sweep(tuple(reversed(loads)), tuple(reductions), stores, anything)


def assuming(sweep: Sweep, condition: Node, truth: Node) -> Sweep:
    """Simplify a sweep for the leaves on which a scalar condition is `TRUE`, or `FALSE`."""

    def visit(each: Node, args: list[Node]) -> Node:
        if each.op.startswith("logical") or (each.op == "where" and each.scope is Scope.ELEMENT):
            return node.apply(each.op, *args)
        # Arithmetic keeps its scope, and so its precision.
        return node.with_args(each, args) if each.scope is Scope.ELEMENT else each

    new = {condition: truth}

    def simple(root: Node) -> Node:
        return node.fold([root], visit, new)[0]

    return Sweep(
        tuple((read, simple(needed)) for read, needed in sweep.loads),
        tuple(node.with_args(each, map(simple, each.args)) for each in sweep.reductions),
        tuple(Store(s.buffer, simple(s.value), simple(s.needed)) for s in sweep.stores),
        simple(sweep.needed),
    )


def loop_nodes(roots: Sequence[Node]) -> list[Node]:
    """List the nodes that must be computed for each element, each after its arguments."""
    ordered = node.in_order(roots, lambda each: each.scope is Scope.ELEMENT)
    return [each for each in ordered if each.scope is Scope.ELEMENT]
