"""A traced step: what each kind of leaf writes, in terms of what it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, cast

import attrs

from typedopt.graph import node
from typedopt.graph.node import Node, Scope


@attrs.frozen(cache_hash=True)
class Buffer:
    """Memory that a step reads or writes.

    Attributes:
        name: An identifier made by the library, safe to put in generated source.
        scope: Whether it holds a value per element, per leaf or per step.
        dtype: How it is stored. Reading converts it to the variant's dtype, or to float64
            if it is a scalar.
        axes: Those of the leaf's axes, counted from the end, along which it has length 1.
        per_block: Whether it has one value for each block of elements. See `blocks.py`.
    """

    name: str
    scope: Scope
    dtype: str
    axes: frozenset[int] = frozenset()
    per_block: bool = False

    def read(self) -> Node:
        """Return the buffer's value before the step."""
        return node.make("read", self.scope, payload=self)


GRAD = "grad"
PARAM = "param"
LISTED = "listed"  # 1 in the rows that a sparse gradient lists, 0 in the others.

PRESENT = node.make("present", Scope.LEAF, boolean=True)  # The leaf's gradient is not None.
SIZE = node.make("size", Scope.LEAF)
SALT = node.make("salt", Scope.LEAF)  # A 24-bit hash of the leaf's name.
# The outputs are new arrays, so they must be written even where nothing changed.
FRESH = node.make("fresh", Scope.STEP, boolean=True)


def hyperparameter(index: int) -> Node:
    """Return an entry of the vector of run-time hyperparameters."""
    return node.make("hyperparameter", Scope.STEP, payload=index)


def buffer_of(read: Node) -> Buffer:
    """Return the buffer that a "read" node reads."""
    return cast("Buffer", read.payload)


class Function(NamedTuple):
    """The payload of a call.

    Attributes:
        body: The function.
        arguments: Its arguments, with `TRACED` in the place of each of the call's own.
        results: For each result, the slot whose shape it has, or None for the leaf's shape.
        batch_axes: Along how many leading axes of the leaf it keeps the indices apart.
        is_formula: Whether it is the engine's own arithmetic, which takes scalars as arrays too and
            may be called when it is not needed.
    """

    body: Callable[..., object]
    arguments: tuple[Hashable, ...]
    results: tuple[Buffer | None, ...]
    batch_axes: int = 0
    is_formula: bool = False


TRACED = object()


def function_of(call: Node) -> Function:
    """Return what a call calls."""
    return cast("Function", call.payload)


@attrs.frozen(cache_hash=True, slots=False)
class Variant:
    """The step of every leaf that has the same dtypes and takes one path through the rules.

    Attributes:
        dtype: The precision of arithmetic on elements. Scalars are always float64.
        outputs: Each buffer's value after the step.
        terms: What one such leaf contributes to each reduction over the tree.
        sparse: Whether the gradient is row-sparse.
        shared: Whether it is no leaf's step, but that of the step-wide scalars.
    """

    dtype: str
    outputs: tuple[tuple[Buffer, Node], ...]
    terms: tuple[tuple[Node, Node], ...] = ()
    sparse: bool = False
    shared: bool = False

    def nodes(self) -> list[Node]:
        """List every node of the variant, each after its arguments."""
        return node.in_order(value for _, value in self.outputs + self.terms)

    def rewritten(
        self, visit: Callable[[Node, list[Node]], Node], known: Mapping[Node, Node] | None = None
    ) -> Variant:
        """Replace each node, given its new arguments, unless `known` has a replacement."""
        roots = [value for _, value in self.outputs + self.terms]
        values = iter(node.fold(roots, visit, dict(known or {})))
        outputs = tuple((buffer, next(values)) for buffer, _ in self.outputs)
        terms = tuple((total, next(values)) for total, _ in self.terms)
        return attrs.evolve(self, outputs=outputs, terms=terms)

    @functools.cached_property
    def calls(self) -> tuple[Node, ...]:
        """Its calls of functions on whole arrays."""
        return tuple(each for each in self.nodes() if each.op == node.CALL)

    @functools.cached_property
    def has_axes(self) -> bool:
        """Whether any of its values is reduced along axes."""
        slots = (buffer.axes for buffer in self.buffers)
        return any(slots) or any(each.op == node.ALONG for each in self.nodes())

    @functools.cached_property
    def has_blocks(self) -> bool:
        """Whether it has slots in 8 bits, and so must be swept in C order."""
        return any(buffer.per_block for buffer in self.buffers)

    @functools.cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The buffers that it reads or writes."""
        read = [buffer_of(each) for each in self.nodes() if each.op == "read"]
        return tuple(dict.fromkeys(read + [buffer for buffer, _ in self.outputs]))
