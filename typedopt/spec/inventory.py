"""Survey a tree of parameters, and check gradients and slots against it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from typedopt import trees
from typedopt.arrays import Array, Layout, describe, overlap
from typedopt.errors import TreeError
from typedopt.graph import blocks
from typedopt.graph.node import Scope
from typedopt.graph.storage import FLOATS, widened
from typedopt.spec.grad import Grad, is_inert
from typedopt.spec.roles import Role
from typedopt.spec.slots import Slot
from typedopt.spec.sparse import RowsLeaf
from typedopt.spec.state import State
from typedopt.trees import label

STATE_CURE = "use the state that this optimizer's init made for these parameters"


@attrs.frozen
class Inventory:
    """A tree of parameters.

    Attributes:
        tree: The tree itself.
        flat: Its structure, names and leaves.
        layouts: The layout of each floating-point leaf, by position. Other leaves pass through.
        told: Returns the roles that a framework gives the leaves, by name.
        recorded: Returns the roles that an existing state has for them, given a layer's number.
    """

    tree: Any
    flat: trees.Flat
    layouts: dict[int, Layout]
    told: Callable[[], Mapping[str, Role]] = attrs.field(default=dict, kw_only=True)
    recorded: Callable[[int], Mapping[str, Role] | None] = attrs.field(
        default=lambda _: None, kw_only=True
    )

    def placeholders(self) -> Any:
        """Return the tree that an optimizer's own `init` is given."""
        slots: list[Slot | None] = [None] * len(self.flat.leaves)
        for leaf, layout in self.layouts.items():
            name, dtype = self.flat.names[leaf], widened(layout.dtype)
            cuts = layout.spread.cuts if layout.spread else ()
            slots[leaf] = Slot(Scope.ELEMENT, layout.shape, dtype, None, leaf, name, cuts=cuts)
        return trees.unflatten(self.tree, self.flat.structure, slots)

    def refuse_sharing(self) -> None:
        """Raise if two parameters share elements."""
        located = {
            leaf: (layout.library.address(self.flat.leaves[leaf]), layout.local)
            for leaf, layout in self.layouts.items()
        }
        for pair in overlap.sharing_pairs(located):
            raise sharing_error(*(label("parameter", self.flat.names[leaf]) for leaf in pair))


def survey(params: object) -> Inventory:
    """Take stock of a tree of parameters."""
    if isinstance(params, Grad | State):
        raise TypeError(
            f"got a {type(params).__name__} where the parameters belong; "
            "the calls are init(params) and update(grads, state, params)"
        )
    flat = trees.flatten(params, depth=trees.MAX_DEPTH)
    layouts = {}
    for leaf, (name, value) in enumerate(zip(flat.names, flat.leaves, strict=True)):
        layout = describe(value)
        if layout and layout.inexact:
            _require_supported(layout, label("parameter", name))
            layouts[leaf] = layout
    if not layouts:
        found = ", ".join(sorted({summary(value) for value in flat.leaves})[:3]) or "nothing"
        raise TreeError(
            f"the parameters have no floating-point leaf, only {found}; pass floating-point "
            "arrays, alone or in dicts, lists, tuples, dataclasses, attrs classes or pytrees"
        )
    return Inventory(params, flat, layouts)


def summary(value: object) -> str:
    """Say in a few words what a leaf is."""
    layout = describe(value)
    if layout is None:
        return "None" if value is None else f"a {type(value).__name__}"
    return f"a {layout.library.name} of {layout.dtype}"


def sharing_error(first: str, second: str) -> TreeError:
    """Return the error for two arrays that share elements."""
    return TreeError(
        f"{first} and {second} share memory, so a step would write it twice; "
        "list a tied weight once and add up its gradients, or copy one of the two"
    )


def _require_supported(layout: Layout, subject: str) -> None:
    if layout.dtype not in FLOATS:
        raise TreeError(
            f"{subject} has dtype {layout.dtype}; convert it to one of {', '.join(FLOATS)}"
        )
    if layout.spread and layout.spread.partial:
        raise TreeError(
            f"{subject} is {layout.spread}, so each process has only a term of a sum; "
            "redistribute it first"
        )


def _require_same_spread(layout: Layout, param: Layout, subject: str) -> None:
    if layout.spread != param.spread:
        found, expected = [each.spread or "not distributed" for each in (layout, param)]
        raise TreeError(
            f"{subject} is {found}, but its parameter is {expected}; redistribute it to match"
        )


def _require_beside(layout: Layout, param: Layout, subject: str) -> None:
    found, expected = [f"a {each.library.home.name} on {each.device}" for each in (layout, param)]
    if found != expected:
        raise TreeError(f"{subject} is {found}, but its parameter is {expected}; move it there")


def require_writable(layout: Layout, subject: str) -> None:
    """Raise unless a step can write an array in place."""
    if not layout.writable:
        what = "read-only" if layout.library.mutable else f"a {layout.library.name}"
        raise TreeError(
            f"{subject} is {what}, so update_inplace cannot change it; "
            "use update, or pass a writable array"
        )
    if overlap.overlaps_itself(layout):
        raise TreeError(f"{subject} is broadcast or overlaps itself; pass a copy of it")


def refuse_gradient(grad: object, param: object, name: str) -> None:
    """Raise if a leaf that passes through is given a gradient."""
    if not is_inert(grad):
        raise TreeError(
            f"{label('parameter', name)} is {summary(param)}, which cannot be trained, yet it has "
            "a gradient; make it a floating-point array or a dataclass of them, or give None as "
            "its gradient"
        )


def gradient_layout(grad: Array, param: Layout, name: str, role: str = "gradient") -> Layout:
    """Check a gradient against its parameter. If it is None or sparse, describe a dense one."""
    subject = label(role, name)
    if grad is None:  # The one to come will be a plain tensor, even for an `nn.Parameter`.
        return param.new() if param.raw else param.packed()
    values = grad.values if isinstance(grad, RowsLeaf) else grad
    layout = describe(float(grad) if type(grad) is int else values)
    if layout is None or not layout.inexact:
        raise TreeError(f"{subject} is {summary(values)}; pass a floating-point array, or None")
    _require_supported(layout, subject)
    _require_beside(layout, param, subject)
    if ("complex" in layout.dtype) != ("complex" in param.dtype):
        raise TreeError(
            f"{subject} is {layout.dtype}, but its parameter is {param.dtype}; "
            "both must be real or both complex"
        )
    if isinstance(grad, RowsLeaf):
        if param.spread:
            raise TreeError(f"{subject} is sparse, but its parameter is distributed; make it dense")
        rows = layout.library.describe(grad.checked(param.shape, subject).values)
        dense = attrs.evolve(param, dtype=rows.dtype, itemsize=rows.itemsize)
        return dense.packed(range(len(param.shape)))
    if layout.shape != param.shape:
        raise TreeError(
            f"{subject} has shape {layout.shape}, but its parameter has shape {param.shape}; "
            "reshape it, since gradients are never broadcast"
        )
    _require_same_spread(layout, param, subject)
    return layout


def slot_layout(value: Array, slot: Slot | None, param: Layout | None, name: str) -> Layout | None:
    """Check one leaf of a state against its template."""
    layout = describe(value)
    subject = label("state", name)
    if slot is None and value is None:
        return None
    if slot is None or layout is None:
        expected = "None" if slot is None else "an array"
        raise TreeError(
            f"{subject} is {summary(value)} where {expected} was expected; {STATE_CURE}"
        )
    if slot.counted is not None and layout.shape != slot.shape:
        raise TreeError(f"the state was made for another number of leaves; {STATE_CURE}")
    dtype = layout.library.storage(slot.dtype, layout.device)
    if (layout.shape, layout.dtype) != (slot.shape, dtype):
        raise TreeError(
            f"{subject} is {layout.dtype} of shape {layout.shape} where {slot.dtype} of shape "
            f"{slot.shape} was expected; {STATE_CURE}"
        )
    if param is not None:
        _require_beside(layout, param, subject)
        if slot.scope is Scope.ELEMENT:
            _require_same_spread(layout, param, subject)
        elif slot.per_block and layout.local.shape != blocks.shape_of_scales(param.local.shape):
            raise TreeError(f"{subject} is not distributed like its parameter; {STATE_CURE}")
    return layout
