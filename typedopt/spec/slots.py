"""Placeholders for the arrays of a state, and the functions that an `init` makes them with.

An optimizer's own `init` sees a placeholder for each parameter and returns a template of its
state. The one template then serves to allocate a state, to check one and to load one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, cast

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from typedopt import trees
from typedopt.errors import RuleError, TreeError
from typedopt.graph.context import from_the_end
from typedopt.graph.node import Scope
from typedopt.graph.tensor import Tensor
from typedopt.spec.traced import Traced

P = TypeVar("P")


@attrs.frozen
class Slot(trees.Opaque):
    """One array of a state.

    Attributes:
        scope: Whether it has a value for each element, for the leaf or for the whole step.
        shape: Its shape.
        dtype: Its dtype.
        fill: Its initial value, or None for a copy of the parameter.
        leaf: The position of its parameter among the leaves, if it has one.
        name: That parameter's name.
        counted: For a clock or a vector of shares, the leaves that have an entry in it.
        axes: If it holds a reduction along axes, those axes, counted from the end.
        leaf_axes: If it has a shape of its own, the axes whose indices are the leaf's.
        initial: Its initial values, if they are not all `fill`.
        follows: Whether it follows edits of the weights.
        remembers: Whether it holds something of the weights, and so starts again after a load.
        delicate: Whether 8 bits would not do for it.
        per_block: Whether it holds the scales of a slot in 8 bits.
        cuts: Each axis along which processes divide its parameter, with the number of parts.
        position: Its own position among the state's leaves, once that is known.
    """

    scope: Scope
    shape: tuple[int, ...]
    dtype: str
    fill: float | None
    leaf: int | None = None
    name: str = ""
    counted: tuple[int, ...] | None = None
    axes: frozenset[int] = frozenset()
    leaf_axes: frozenset[int] = frozenset()
    initial: NDArray[np.generic] | None = attrs.field(default=None, eq=False)
    follows: bool = False
    remembers: bool = False
    delicate: bool = False
    per_block: bool = False
    cuts: tuple[tuple[int, int], ...] = ()
    position: int = -1

    def __array__(self, *_: object, **__: object) -> None:
        raise RuleError(_USE_HELPERS)


_USE_HELPERS = (
    "inside `init`, leaves are placeholders: make slots with zeros_like(params), "
    "full_like(params, value), scalars_like(params), scalar(value), or params itself for a copy"
)


def map_slots(function: Callable[[Slot], Slot | None], params: P) -> P:
    """Apply a function to each placeholder of a tree."""

    def visit(leaf: object) -> Slot | None:
        if leaf is not None and not isinstance(leaf, Slot):
            raise RuleError(f"got {type(leaf).__name__}; {_USE_HELPERS}")
        return leaf and function(leaf)

    return trees.map_leaves(visit, params)


def _fill(value: object) -> float:
    if isinstance(value, Traced):
        return cast("float", value.value)
    if callable(value):
        raise RuleError("a slot cannot start at a schedule; annotate that field as `float`")
    return float(cast("float", value))


def full_like(params: P, value: float) -> P:
    """In an `init`: a slot of each parameter's shape, filled with `value`."""
    return map_slots(lambda slot: attrs.evolve(slot, fill=_fill(value)), params)


def values_like(params: P, values: Callable[[str], ArrayLike]) -> P:
    """In an `init`: a slot of each parameter's shape, filled by a function of its name.

    What the function returns is broadcast. A rule that returns the slot as it came only reads it.
    """

    def filled(slot: Slot) -> Slot:
        given = np.asarray(values(slot.name), slot.dtype)
        try:
            return attrs.evolve(slot, fill=0.0, initial=np.broadcast_to(given, slot.shape))
        except ValueError:
            raise TreeError(
                f"{trees.label('parameter', slot.name)} has shape {slot.shape}, but its optimizer "
                f"has values of shape {given.shape} for it"
            ) from None

    return map_slots(filled, params)


def zeros_like(params: P) -> P:
    """In an `init`: a slot of each parameter's shape, filled with zeros."""
    return full_like(params, 0.0)


def scalars_like(params: P, value: float = 0.0) -> P:
    """In an `init`: a slot of one float64 for each parameter."""
    return map_slots(
        lambda slot: Slot(Scope.LEAF, (), "float64", _fill(value), slot.leaf, slot.name), params
    )


def shaped_like(
    params: P,
    shape: Callable[[tuple[int, ...]], tuple[int, ...] | None],
    batch_axes: Callable[[tuple[int, ...]], int] = lambda _: 0,
) -> P:
    """In an `init`: zeros for `ops.on_arrays`, whose shape is a function of each parameter's.

    Where the function returns None, the leaf has no such slot. `batch_axes` tells how many leading
    axes the slot shares with the leaf. If the leaf is sharded only along those, so is the slot.
    """

    def reshaped(slot: Slot) -> Slot | None:
        if (own := shape(slot.shape)) is None:
            return None
        count = batch_axes(slot.shape)
        if own[:count] != slot.shape[:count]:
            raise RuleError(
                f"a slot of shape {own} cannot share {count} leading axes with "
                f"{trees.label('parameter', slot.name)}, of shape {slot.shape}"
            )
        shared = frozenset(range(count))
        return attrs.evolve(slot, scope=Scope.WHOLE, shape=own, fill=0.0, leaf_axes=shared)

    return map_slots(reshaped, params)


def reduced_like(params: P, axes: Callable[[tuple[int, ...]], tuple[int, ...] | None]) -> P:
    """In an `init`: zeros for a reduction along axes, which are a function of each shape.

    Where the function returns None, the leaf has no such slot.
    """

    def reduced(slot: Slot) -> Slot | None:
        if (given := axes(slot.shape)) is None:
            return None
        chosen, ndim = from_the_end(given, len(slot.shape)), len(slot.shape)
        shape = tuple(1 if at - ndim in chosen else n for at, n in enumerate(slot.shape))
        scope = Scope.WHOLE if chosen else Scope.ELEMENT
        kept = frozenset(at for at in range(ndim) if chosen and at - ndim not in chosen)
        return attrs.evolve(slot, scope=scope, shape=shape, fill=0.0, axes=chosen, leaf_axes=kept)

    return map_slots(reduced, params)


def following(slots: P) -> P:
    """In an `init`: mark slots as following edits of the weights. See `Step.follow_edits`."""
    return map_slots(lambda slot: attrs.evolve(slot, follows=True), slots)


def scalar(value: float = 0.0) -> Tensor:
    """In an `init`: one float64 that all leaves share. Outside a rule, read it with `float`."""
    return cast("Tensor", Slot(Scope.STEP, (), "float64", _fill(value)))


def select(params: P, wanted: Callable[[str], bool]) -> P:
    """In an `init`: the parameters whose names pass a test, with None for the others."""
    return map_slots(lambda slot: slot if wanted(slot.name) else None, params)


def shapes_in(params: object) -> dict[str, tuple[int, ...]]:
    """In an `init`: the shape of each parameter, by its name."""
    return {slot.name: slot.shape for slot in trees.flatten(params).leaves if slot is not None}
