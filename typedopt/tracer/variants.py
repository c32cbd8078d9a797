"""Trace a stack once for each kind of leaf, and say where each leaf's buffers are."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from typedopt import trees
from typedopt.errors import RuleError
from typedopt.graph import edits, moves, node, precision
from typedopt.graph.node import Node, Scope
from typedopt.graph.storage import HALVES, real_part, widened
from typedopt.graph.tensor import Tensor, number
from typedopt.graph.variant import (
    GRAD,
    LISTED,
    PARAM,
    PRESENT,
    Buffer,
    Variant,
    function_of,
    hyperparameter,
)
from typedopt.spec.inventory import Inventory
from typedopt.spec.layers import Layer
from typedopt.spec.slots import Slot
from typedopt.spec.stack import WEIGHT, Setting, Stack
from typedopt.spec.state import (
    APPLIED,
    COUNTS,
    STEP,
    AnyState,
    clock_of,
    residual_of,
    shares_of,
    split,
    state_layers,
    with_fields,
)
from typedopt.tracer.step import Call, Clock, Facts, Trace, run_eval_rule, run_rule
from typedopt.tracer.template import Template, template_of


class Mode(enum.IntEnum):
    """The calls that run a traced stack."""

    INPLACE = 0
    PURE = 1
    EVAL = 2
    MOVE = 3  # As `PURE`, but for each parameter it gives what is to be added to it.
    LITERAL = 4  # As `PURE`, but nothing is simplified.


class Entry(NamedTuple):
    """Where a buffer is in the state: the position of a leaf, and an index if that is a vector."""

    position: int
    index_: int | None = None


def input_buffer(number: int, dtype: str) -> Buffer:
    """Return where a leaf has its part of one of the stack's `trees`."""
    return Buffer(f"input{number}", Scope.ELEMENT, real_part(dtype))


class _Layer:
    """The buffers of one layer of the template."""

    def __init__(self, number: int, state: AnyState) -> None:
        clock: Slot = clock_of(state)
        self.number = number
        self.step = Buffer(f"step{number}", Scope.STEP, "int64")
        self.applied = Buffer(f"applied{number}", Scope.STEP, "int64")
        self.count = Buffer(f"count{number}", Scope.LEAF, "int64")
        self.shared = {
            self.step: Entry(clock.position, STEP),
            self.applied: Entry(clock.position, APPLIED),
        }
        self.of_leaf = {
            leaf: {self.count: Entry(clock.position, COUNTS + index)}
            for index, leaf in enumerate(clock.counted or ())
        }
        self.share = Buffer(f"share{number}", Scope.LEAF, "float64")
        if shares := shares_of(state):
            for index, leaf in enumerate(shares.counted):
                self.of_leaf[leaf][self.share] = Entry(shares.position, index)
        self.fields: dict[Buffer, str] = {}
        self.copies: set[Buffer] = set()
        self.followers: set[Buffer] = set()
        self.scales: dict[Buffer, Buffer] = {}
        self.residuals: dict[int, Buffer] = {}
        for index, (field, value) in enumerate(split(state)[0].items()):
            for slot in filter(None, trees.flatten(value).leaves):
                if slot.per_block:
                    codes = Buffer(f"slot{number}_{index}", Scope.ELEMENT, slot.dtype)
                    scales = attrs.evolve(codes, name=f"scales{number}_{index}", per_block=True)
                    self.scales[codes], self.of_leaf[slot.leaf][scales] = (
                        scales,
                        Entry(slot.position),
                    )
                    continue
                scope = Scope.ELEMENT if slot.axes else slot.scope
                buffer = Buffer(f"slot{number}_{index}", scope, real_part(slot.dtype), slot.axes)
                self.fields[buffer] = field
                if slot.fill is None:
                    self.copies.add(buffer)
                if slot.follows:
                    self.followers.add(buffer)
                entries = self.shared if slot.leaf is None else self.of_leaf[slot.leaf]
                if buffer in entries:
                    raise RuleError(
                        f"{type(state).__name__}.{field} must hold one slot, not several"
                    )
                entries[buffer] = Entry(slot.position)
        for slot in filter(None, trees.flatten(residual_of(state)).leaves):
            self.residuals[slot.leaf] = Buffer(precision.RESIDUAL, Scope.ELEMENT, slot.dtype)
            self.of_leaf[slot.leaf][self.residuals[slot.leaf]] = Entry(slot.position)

    def slots(self, leaf: int) -> dict[str, Buffer]:
        buffers = [*self.shared, *self.of_leaf.get(leaf, ())]
        return {self.fields[buffer]: buffer for buffer in buffers if buffer in self.fields}

    def read(self, buffer: Buffer, param: Node) -> Node:
        """Return a slot's value. A copy is of the parameter as the first update finds it."""
        value = precision.slot_value(buffer, self.scales.get(buffer))
        if buffer in self.followers:
            value = edits.followed(value, self.share.read(), param)
        is_first = (Tensor(self.count.read()) == 0).node
        return node.where(is_first, param, value) if buffer in self.copies else value

    def writes(
        self, state: AnyState, leaf: int, found: Node, left: Node
    ) -> Iterator[tuple[Buffer, Node]]:
        """Yield what to store of a traced state, given the parameter before and after the step."""
        clock: Clock = clock_of(state)
        yield self.step, clock.step
        yield self.applied, number(Tensor(clock.applied))
        if leaf in self.of_leaf:
            yield self.count, clock.count
        values = {buffer: getattr(state, field).node for field, buffer in self.slots(leaf).items()}
        for buffer in filter(self.followers.__contains__, values):
            values[buffer], share = self._follower(buffer, values[buffer], clock, found, left)
            yield self.share, share
        yield from precision.slot_stores(values, self.scales, self.noise(clock))

    def noise(self, clock: Clock) -> Node:
        """Return that with which the layer's results are rounded."""
        return precision.rounding_noise(clock.seed, self.step.read())

    def _follower(
        self, buffer: Buffer, value: Node, clock: Clock, found: Node, left: Node
    ) -> tuple[Node, Node]:
        old, old_share = self.read(buffer, found), self.share.read()
        new = node.taken(value, clock.wrote)
        if clock.magnifies:
            noise = edits.dither(found, clock.step) if buffer.dtype == "float32" else node.ZERO
            left = node.taken(left, clock.moved)
            stored, share = edits.to_store_magnified(new, clock.share, left, noise)
        else:
            stored, share = edits.to_store(new, clock.share, left)
        # What changes a leaf that has no gradient, such as a running mean, is no edit.
        stored, share = (
            node.where(clock.moved, stored, new),
            node.where(clock.moved, share, node.ZERO),
        )
        follows = ((Tensor(old_share) != 0) | (Tensor(share) != 0)).node
        needed = node.both(clock.wrote, node.either(node.changes(new, old), follows))
        if buffer in self.copies:
            needed = node.either(
                needed, node.both(clock.wrote, (Tensor(self.count.read()) == 0).node)
            )
        return node.where(needed, stored, buffer.read()), node.where(clock.wrote, share, old_share)


def _numbers(call: Node) -> list[float]:
    return [each for each in function_of(call).arguments if isinstance(each, int | float)]


def _outline(state: AnyState, param: Tensor) -> list[object]:
    """List the operations and literals of a traced result. A rule may make its functions anew."""
    slots = [value for layer in state_layers(state) for value in split(layer)[0].values()]
    return [
        (each.op, _numbers(each) if each.op == node.CALL else each.payload)
        for each in node.in_order(each.node for each in (param, *slots) if each is not None)
    ]


class Tracer:
    """Traces a stack's update, or else its evaluation point.

    With `formulas`, `Schedule`s become part of the step instead of being computed by the host.
    """

    def __init__(
        self,
        stack: Stack[Layer],
        template: Template,
        inventory: Inventory,
        *,
        mode: Mode,
        formulas: bool = False,
    ) -> None:
        def traced(index: int, setting: Setting) -> Tensor:
            if formulas and index in stack.formulas.traced:
                step = Tensor(self._layers[setting.layer].step.read())
                return Tensor(number(stack.formulas.traced[index].at(step)))
            return Tensor(hyperparameter(index))

        self._template, self._inventory = template.state, inventory
        self._mode, self._stack = mode, stack
        self._layers = [_Layer(*each) for each in enumerate(state_layers(template.state))]
        self._optimizer = stack.substituted(traced)
        self._traced: dict[Hashable, list[tuple[Trace, Variant]]] = {}
        self._reductions: dict[Hashable, list[Node]] = {}
        self.shared = {b: entry for layer in self._layers for b, entry in layer.shared.items()}
        self._candidates: dict[Buffer, dict[Node, None]] = {buffer: {} for buffer in self.shared}

    @property
    def leaves(self) -> list[int]:
        """The leaves that the stack updates."""
        return list(self._layers[0].of_leaf)

    def entries(self, leaf: int) -> dict[Buffer, Entry]:
        """Return where the buffers of a leaf's own state are."""
        return {b: at for layer in self._layers for b, at in layer.of_leaf.get(leaf, {}).items()}

    def variant(
        self,
        leaf: int,
        grad: str | None = None,
        *,
        sparse: bool = False,
        trees: Sequence[str | None] | None = None,
    ) -> Variant:
        """Return the step of a leaf. Its gradient has the dtype `grad`, or else its own.

        `trees` has the dtype of its part of each such input, or None where it has none.
        """
        layout = self._inventory.layouts[leaf]
        facts = Facts(self._inventory.flat.names[leaf], layout.shape)
        param, grad = layout.dtype, grad or layout.dtype
        dtypes = tuple([param] * len(self._stack.trees) if trees is None else trees)
        known = self._traced.setdefault((param, grad, sparse, dtypes, *self.entries(leaf)), [])
        for trace, variant in known:
            if all(question(facts) == answer for question, answer in trace.questions):
                return variant
        trace = Trace(facts, inputs=self._inputs(dtypes))
        known.append(
            (trace, self._trace(trace, leaf, real_part(param), real_part(grad), sparse=sparse))
        )
        return known[-1][1]

    def _inputs(self, dtypes: Sequence[str | None]) -> dict[str, tuple[Node, Node]]:
        found = {
            name: (hyperparameter(entry + 1), (Tensor(hyperparameter(entry)) > 0).node)
            for name, entry in self._stack.input_entries.items()
        }
        for at, (name, dtype) in enumerate(zip(self._stack.trees, dtypes, strict=True)):
            absent = (node.ZERO, node.FALSE)
            found[name] = (input_buffer(at, dtype).read(), node.TRUE) if dtype else absent
        return found

    def _trace(self, trace: Trace, leaf: int, dtype: str, grad: str, *, sparse: bool) -> Variant:
        param = Buffer(PARAM, Scope.ELEMENT, dtype)
        dtype = widened(dtype)
        residual = self._layers[0].residuals.get(leaf)
        whole = precision.restored(param, residual)
        trace.found = moves.finite(whole)
        old = Tensor(trace.found)
        state = self._traced_state(self._template, iter(self._layers), leaf, old.node)
        call = Call(hyperparameter(WEIGHT), PRESENT)
        if sparse:
            listed = Tensor(Buffer(LISTED, Scope.ELEMENT, dtype).read()) != 0
            call = attrs.evolve(call, listed=listed.node)
        if self._mode is Mode.EVAL:
            point = run_eval_rule(trace, self._optimizer, state, old, call)
            outputs = {
                param: precision.nearest(moves.with_infinities(point.node, whole), param, whole)
            }
        else:
            gradient = Tensor(Buffer(GRAD, Scope.ELEMENT, grad).read())
            results = [
                run_rule(each, self._optimizer, gradient, state, old, call)
                for each in (trace, Trace(trace.facts, trace.found, trace.inputs))
            ]
            if _outline(*results[0]) != _outline(*results[1]):
                raise RuleError(
                    "the rules gave another formula when they were traced again, so a value that "
                    "changes, such as NumPy's noise, would be frozen; use ops.uniform or "
                    "ops.normal, or make it a hyperparameter or an input"
                )
            state, new = results[0]
            as_move = self._mode is Mode.MOVE
            result = new.node if trace.afresh else moves.with_infinities(new.node, whole)
            clocks = zip(self._layers, map(clock_of, state_layers(state)), strict=True)
            # The innermost layer has the last seed, and its noise serves the slots too.
            noise = [layer.noise(clock) for layer, clock in clocks if leaf in layer.of_leaf][-1]
            outputs = precision.split(result, param, residual, noise, as_move=as_move)
            if as_move and param.dtype not in HALVES:
                outputs[param] = moves.addend(new.node, old.node, float(np.finfo(dtype).eps))
            for layer, traced in zip(self._layers, state_layers(state), strict=True):
                outputs.update(layer.writes(traced, leaf, old.node, new.node))
            for buffer, values in self._candidates.items():
                values[node.fold([outputs.pop(buffer)], node.simplified, {})[0]] = None
        for frame in trace.frames:
            totals = [total for total, _ in frame.terms]
            if self._reductions.setdefault(frame.site, totals) != totals:
                raise RuleError(
                    "a rule must make the same reductions over the tree for every leaf; "
                    "let a leaf that should not count contribute zero"
                )
        terms = tuple(term for frame in trace.frames for term in frame.terms)
        variant = Variant(dtype, tuple(outputs.items()), terms, sparse)
        if trace.afresh:  # Such a rule decides for itself what becomes of an infinity.
            variant = variant.rewritten(node.with_args, {old.node: whole})
        return self._finished(variant)

    def _finished(self, variant: Variant) -> Variant:
        return variant if self._mode is Mode.LITERAL else variant.rewritten(node.simplified)

    def _traced_state(
        self, template: AnyState, layers: Iterator[_Layer], leaf: int, param: Node
    ) -> AnyState:
        layer = next(layers)
        own, inner = split(template)
        slots = layer.slots(leaf)
        values: dict[str, object] = dict.fromkeys(own)
        values |= {field: Tensor(layer.read(buffer, param)) for field, buffer in slots.items()}
        for field, value in inner.items():
            states = value if isinstance(value, tuple) else (value,)
            traced = tuple(self._traced_state(each, layers, leaf, param) for each in states)
            values[field] = traced if isinstance(value, tuple) else traced[0]
        followers = frozenset(field for field, b in slots.items() if b in layer.followers)
        clock = Clock(layer.number, layer.step.read(), layer.count.read(), slots, followers)
        return with_fields(template, _clock=clock, **values)

    def shared_variant(self) -> Variant:
        """Return the step of the scalars that all leaves share, once every leaf is traced."""
        outputs = []
        for layer in () if self._mode is Mode.EVAL else self._layers:
            for buffer in layer.shared:
                # A leaf that goes to another optimizer leaves this one's scalars as they are.
                unchanged = node.ZERO if buffer is layer.applied else buffer.read()
                values = [each for each in self._candidates[buffer] if each is not unchanged]
                if len(values) > 1 and buffer in layer.fields:
                    raise RuleError(
                        f"the scalar {layer.fields[buffer]!r} is shared by all leaves, "
                        "so its rule cannot depend on a leaf's name or shape"
                    )
                latest = functools.partial(node.apply, "maximum")
                outputs.append((buffer, functools.reduce(latest, values or [unchanged])))
        return self._finished(Variant("float64", tuple(outputs), shared=True))


def dense_variants(
    stack: Stack[Layer], inventory: Inventory
) -> tuple[Template, dict[int, Variant], Variant]:
    """Trace an update with no call at hand: each leaf's variant, and the shared scalars'."""
    template = template_of(stack.optimizer, inventory)
    tracer = Tracer(stack, template, inventory, mode=Mode.PURE)
    variants = {leaf: tracer.variant(leaf) for leaf in tracer.leaves}
    return template, variants, tracer.shared_variant()
