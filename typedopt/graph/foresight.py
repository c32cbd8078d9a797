"""Find the scalars of a step that follow from its clocks, whatever the gradient's values are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from typedopt.graph import node
from typedopt.graph.node import Node, Scope
from typedopt.graph.operations import FUNCTIONS, OPERATIONS
from typedopt.graph.variant import PRESENT, Buffer, Variant, buffer_of

# Their last bit depends on the back end, so a copy of a slot that is made with them would drift.
_INEXACT = frozenset(FUNCTIONS) - {"abs", "floor", "maximum", "minimum", "sqrt"}


class Dependencies(NamedTuple):
    """What it takes to work out some scalars of a variant, step after step.

    Attributes:
        sources: The reads and hyperparameters.
        updates: The value that each of those reads will have in the next step, if it changes.
        chances: The step-wide conditions in those that cannot be foreseen, as whether to skip.
    """

    sources: list[Node]
    updates: dict[Node, Node]
    chances: list[Node]


class Foresight:
    """Looks at the variants of one step. The last is that of the step-wide scalars."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._shared, self._hidden = variants[-1], set[Buffer]()
        stores = [(b, new) for each in variants for b, new in each.outputs if b.scope <= Scope.LEAF]
        while True:
            self._chances: set[Node] = set()
            found = node.fold([new for _, new in stores], self._is_known_but_for_chance, {})
            hidden = {b for (b, _), is_known in zip(stores, found, strict=True) if not is_known}
            if hidden == self._hidden:
                break
            self._hidden = hidden

    def _is_known(self, each: Node, args: list[bool]) -> bool:
        if each.scope > Scope.LEAF:
            return False
        if each.op == "read":
            return buffer_of(each) not in self._hidden
        is_given = each is PRESENT or each.op in ("constant", "hyperparameter")
        return is_given or (each.op in OPERATIONS and all(args))

    def _is_known_but_for_chance(self, each: Node, args: list[bool]) -> bool:
        is_known = self._is_known(each, args) and each.op not in _INEXACT
        if not is_known and each.boolean and each.scope is Scope.STEP:
            self._chances.add(each)
        return is_known or each in self._chances

    def foreseeable(self, values: Iterable[Node]) -> list[Node]:
        """List those of some values that a step computes, and that the host could compute too."""
        computed = [each for each in dict.fromkeys(values) if each.args or each.op == "read"]
        found = node.fold(computed, self._is_known, {})
        return [each for each, is_known in zip(computed, found, strict=True) if is_known]

    def dependencies(self, variant: Variant, values: Sequence[Node]) -> Dependencies:
        """Return what some foreseeable values of a variant depend on."""
        stores = {buffer.read(): new for buffer, new in self._shared.outputs + variant.outputs}
        used, updates = node.in_order(values), dict[Node, Node]()
        later: list[Node] = []
        while new := {e: stores[e] for e in used + later if e in stores and e not in updates}:
            updates |= new
            later = node.in_order(updates.values(), lambda each: each not in self._chances)
        sources = [e for e in dict.fromkeys(used + later) if e.op in ("read", "hyperparameter")]
        return Dependencies(sources, updates, [each for each in later if each in self._chances])
