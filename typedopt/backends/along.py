"""Reductions along axes in the leaves' own library, for the leaves whose kernels do not do them."""

from __future__ import annotations

import functools
import math
from typing import cast

import attrs

from typedopt.arrays import Array, Library, library_of
from typedopt.arrays.algebra import Algebra
from typedopt.backends.job import Task
from typedopt.graph import node
from typedopt.graph.axes import Along, along_of, constant_axes
from typedopt.graph.node import Node, Scope
from typedopt.graph.passes import Timing
from typedopt.graph.variant import TRACED, Buffer, Function, Variant, buffer_of


def reduce(library: Library, dtype: str, along: Along, x: Array) -> Array:
    """Reduce an array along some axes, which stay with length 1."""
    op, length = along.op, math.prod(x.shape[axis] for axis in along.axes)
    for axis in sorted(along.axes, reverse=True):
        shape = (*x.shape[:axis], 1, *x.shape[axis:][1:])
        if op == "sum_squares":
            op, x = "sum", Algebra(library, dtype).sum_squares(x, axis)
        elif op == "sum":
            x = library.xp.sum(x, axis)
        else:
            x = library.xp.amax(x, axis) if length else library.xp.sum(x, axis) - math.inf
        x = library.xp.reshape(x, shape)
    return x / length if along.mean else x


@Algebra.on_stacks
@attrs.frozen
class _Formula:
    """Some reduced values, as a function for the host to call on stacks of leaves."""

    inputs: tuple[Node, ...]
    results: tuple[Node, ...]
    dtype: str

    def __call__(self, _: Algebra, *values: Array) -> tuple[Array, ...]:
        like = max((each for each in values if type(each) is not float), key=lambda x: x.ndim)
        library = cast("Library", library_of(like))

        def visit(each: Node, args: list[Array]) -> Array:
            if each.op == node.ALONG:
                return reduce(library, self.dtype, along_of(each), args[0])
            return library.apply(each.op, *args)

        known: dict[Node, Array] = {
            each.args[1]: None for each in node.in_order(self.results) if each.op == node.ALONG
        }
        for each, value in zip(self.inputs, values, strict=True):
            known[each] = library.cast(value, "bool" if each.boolean else self.dtype, like)
            if known[each].ndim == 1:  # A scalar for each leaf of the stack.
                known[each] = library.xp.reshape(known[each], (-1, *[1] * (like.ndim - 1)))
        return tuple(node.fold(self.results, visit, known))


def mixed_axes(function: Function, ndim: int) -> set[int]:
    """Return the axes of a leaf along which a function does not keep the indices apart."""
    if not isinstance(formula := function.body, _Formula):
        return set(range(function.batch_axes, ndim))
    inside = node.in_order(formula.results, lambda each: each not in formula.inputs)
    return {ndim + axis for e in inside if e.op == node.ALONG for axis in along_of(e).axes}


def _whole(buffer: Buffer) -> Buffer:
    return attrs.evolve(buffer, scope=Scope.WHOLE, axes=frozenset()) if buffer.axes else buffer


def on_host(task: Task) -> Task:
    """Return a task in which the host computes the reduced values, between stages."""
    places = {_whole(buffer): place for buffer, place in task.places.items()}
    return attrs.evolve(task, variant=with_calls(task.variant), places=places)


@functools.lru_cache(maxsize=64)
def with_calls(variant: Variant) -> Variant:
    """Replace the reduced values that sweeps or slots need by the results of calls."""
    constant, time = constant_axes(variant.nodes()), Timing([variant])

    def is_computed(each: Node) -> bool:
        return bool(constant.get(each)) and each.op != "read"

    def needs_elements(user: Node) -> bool:
        return not constant[user] or (user.op == node.ALONG and not along_of(user).of_reduced)

    wanted: dict[tuple[Node, Buffer | None], None] = {
        (arg, None): None
        for e in variant.nodes()
        if needs_elements(e)
        for arg in e.args
        if constant[arg]
    }
    for buffer, value in variant.outputs:
        if buffer.axes and value is not buffer.read():
            new = node.if_changed(value, buffer.read())
            if constant[new] != buffer.axes:  # It must take the slot's shape.
                new = node.make("where", Scope.ELEMENT, node.TRUE, new, buffer.read())
                constant |= constant_axes([new])
            wanted[new, buffer] = None
        elif constant[value] and not buffer.axes:
            wanted[value, None] = None

    known: dict[Node, Node] = {}  # What stands for each reduced value among whole elements.
    slots: dict[Buffer, Node] = {}
    for sweeps in sorted({time(value).sweeps for value, _ in wanted}):
        due = [each for each in wanted if time(each[0]).sweeps == sweeps]
        results = tuple(value for value, _ in due)
        inside = [each for each in node.in_order(results, is_computed) if is_computed(each)]
        whole = [e.args[0] for e in inside if needs_elements(e)]
        others = [arg for e in inside if e.op != node.ALONG for arg in e.args]
        others += [*results, *(e.args[0] for e in inside if not needs_elements(e))]
        inputs = tuple(dict.fromkeys([*whole, *(e for e in others if not is_computed(e))]))
        uses = [time.known_part(e.args[1], sweeps - 1) for e in inside if e.op == node.ALONG]
        needed = functools.reduce(node.either, uses) if uses else node.TRUE
        shapes = tuple(buffer and _whole(buffer) for _, buffer in due)
        formula = _Formula(inputs, results, variant.dtype)
        function = Function(formula, (TRACED,) * len(inputs), shapes, is_formula=True)
        arguments = node.fold(inputs, node.with_args, dict(known))
        for at, each in enumerate(inputs):
            if each.op == "read" and each not in whole:
                arguments[at] = _whole(buffer_of(each)).read()
            elif each.boolean:
                arguments[at] = node.where(arguments[at], node.ONE, node.ZERO)
        [needed] = node.fold([needed], node.with_args, dict(known))
        call = node.make(node.CALL, Scope.WHOLE, needed, *arguments, payload=function)
        for index, (value, slot) in enumerate(due):
            result = node.make(
                node.RESULT, Scope.WHOLE if slot else Scope.ELEMENT, call, payload=index
            )
            if slot:
                slots[slot] = node.where(needed, result, _whole(slot).read())
            else:
                known[value] = node.where(needed, result, node.ZERO)

    changes = tuple((b, node.changes(v, b.read()) if b.axes else v) for b, v in variant.outputs)
    rest = attrs.evolve(variant, outputs=changes).rewritten(node.with_args, known)
    outputs = tuple(
        (_whole(b), node.where(v, slots.get(b, _whole(b).read()), _whole(b).read()))
        if b.axes
        else (b, v)
        for b, v in rest.outputs
    )
    return attrs.evolve(rest, outputs=outputs)
