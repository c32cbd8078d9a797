"""Run an optimizer's own `init` on placeholders, and make real states from the result."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from typing import Any, cast

import attrs

from typedopt import trees
from typedopt.arrays import NUMPY, Array
from typedopt.errors import RuleError
from typedopt.graph.node import Scope
from typedopt.graph.storage import HALVES
from typedopt.spec import slots
from typedopt.spec.inventory import STATE_CURE, Inventory
from typedopt.spec.layers import Layer, NarrowsResidual, inner_optimizers, layers, path
from typedopt.spec.slots import Slot
from typedopt.spec.stack import Stack
from typedopt.spec.state import (
    COUNTS,
    AnyState,
    State,
    clock_of,
    inner_states,
    split,
    state_layers,
    with_fields,
)
from typedopt.tracer.roles import initializing, with_records

on_placeholders = contextvars.ContextVar("on_placeholders", default=False)


@attrs.frozen
class Template:
    """A state with a `Slot` for each array."""

    state: AnyState
    flat: trees.Flat

    def filled(self, arrays: Iterable[Array]) -> AnyState:
        """Return a real state, given what goes at each of the template's leaves."""
        return trees.unflatten(self.state, self.flat.structure, arrays)


def layer_template(
    optimizer: Layer, own_init: Callable[[Any, Any], Any], params: object
) -> AnyState:
    """Return one layer's part of a template, given its own `init` and placeholders."""
    name = type(optimizer).__name__
    state = own_init(optimizer, params)
    if not isinstance(state, State):
        raise RuleError(f"{name}.init must return a State, but returned {type(state).__name__}")
    if len(inner_states(state)) != len(inner_optimizers(optimizer)):
        raise RuleError(f"the state of {name} must hold one state for each optimizer inside it")
    for field, value in split(state)[0].items():
        if not all(each is None or isinstance(each, Slot) for each in trees.flatten(value).leaves):
            raise RuleError(
                f"{name}.init put {value!r} in {field!r}; make a slot with zeros_like(params), "
                "full_like(params, value), scalars_like(params) or scalar(value)"
            )
    counted = [s.leaf for s in trees.flatten(params).leaves if s and path(optimizer, s.name)]
    unfrozen, wraps = {None, *counted}, bool(inner_states(state))

    def kept(slot: Slot) -> Slot | None:
        # What an average keeps is all about the weights. Another rule's moments are not.
        of_point = optimizer.has_own_point and (wraps or slot.scope is Scope.LEAF)
        remembers = slot.leaf is not None and (slot.fill is None or slot.follows or of_point)
        if slot.leaf not in unfrozen:
            return None
        return attrs.evolve(slot, remembers=True) if remembers else slot

    own = {field: slots.map_slots(kept, value) for field, value in split(state)[0].items()}
    if any(slot and slot.follows for slot in trees.flatten(own).leaves):
        own["_shares"] = Slot(Scope.STEP, (len(counted),), "float64", 0, counted=tuple(counted))
    clock = Slot(Scope.STEP, (COUNTS + len(counted),), "int64", 0, counted=tuple(counted))
    return with_fields(state, _clock=clock, **own)


def template_of(optimizer: Layer, inventory: Inventory) -> Template:
    """Return what an optimizer's state for some parameters is like."""
    token = on_placeholders.set(True)
    try:
        with initializing(optimizer, inventory):
            state = cast("Any", optimizer).init(inventory.placeholders())
    finally:
        on_placeholders.reset(token)
    state = with_fields(state, _residual=_residuals(optimizer, inventory, state))
    structure, names, leaves = trees.flatten(state, "state")
    leaves = [slot and attrs.evolve(slot, position=at) for at, slot in enumerate(leaves)]
    return Template(trees.unflatten(state, structure, leaves), trees.Flat(structure, names, leaves))


def _residuals(optimizer: Layer, inventory: Inventory, state: AnyState) -> object:
    layouts = inventory.layouts
    bits = {leaf: 16 for leaf in clock_of(state).counted if layouts[leaf].dtype in HALVES}
    for layer, own in zip(layers(optimizer), state_layers(state), strict=True):
        if isinstance(layer, NarrowsResidual):
            for leaf in bits.keys() & clock_of(own).counted:
                bits[leaf] = min(bits[leaf], layer.residual_bits(layouts[leaf].size))
    dtypes = {leaf: f"int{each}" for leaf, each in bits.items() if each}

    def residual(slot: Slot) -> Slot | None:
        return attrs.evolve(slot, dtype=dtypes[slot.leaf], fill=0) if slot.leaf in dtypes else None

    return slots.map_slots(residual, inventory.placeholders()) if dtypes else None


def template_for(
    stack: Stack[Layer], inventory: Inventory, has_slot: Callable[[int, str], bool]
) -> Template:
    """Return the template for a state that already exists.

    It may have a slot that a new state would lack, if a hyperparameter has since become zero.

    Args:
        stack: The optimizer.
        inventory: The parameters.
        has_slot: Tells whether the layer with this number has a value in this field.
    """
    template = template_of(stack.optimizer, inventory)
    fuller = {
        number
        for number, layer in enumerate(state_layers(template.state))
        for field, value in split(layer)[0].items()
        if value is None and has_slot(number, field)
    }
    if not fuller:
        return template
    nonzero = stack.substituted(lambda _, each: each.value or (0.5 if each.layer in fuller else 0))
    return template_of(nonzero, inventory)


def require_state(state: object) -> AnyState:
    """Return a call's state, if that is what it is."""
    if not isinstance(state, State):
        raise TypeError(f"got a {type(state).__name__} where the state belongs; {STATE_CURE}")
    return state


def template_like(stack: Stack[Layer], inventory: Inventory, state: AnyState) -> Template:
    """Return the template that a state, which is yet to be checked, should fit."""
    require_state(state)
    actual, inventory = dict(enumerate(state_layers(state))), with_records(inventory, state)
    return template_for(
        stack, inventory, lambda layer, field: getattr(actual.get(layer), field, None) is not None
    )


def home_of(slot: Slot, inventory: Inventory) -> tuple[Any, Array]:
    """Return the library that a slot belongs to, and an array on its device.

    If that array has the slot's shape, the slot is spread over processes as it is.
    """
    if slot.leaf is not None:
        layout, like = inventory.layouts[slot.leaf], inventory.flat.leaves[slot.leaf]
        if layout.spread and slot.leaf_axes:
            like = layout.spread.resized(like, slot.shape, slot.leaf_axes)
        return layout.library, like
    for leaf, layout in inventory.layouts.items():
        if layout.library.keeps_scalars(layout):
            like = inventory.flat.leaves[leaf]
            # It is never distributed, though its length may happen to be the leaf's.
            return layout.library.home, layout.spread.unwrap(like) if layout.spread else like
    return NUMPY, 0.0


def initial_array(slot: Slot | None, inventory: Inventory) -> Array:
    """Return what a slot holds before the first update."""
    if slot is None:
        return None
    library, like = home_of(slot, inventory)
    return initializer(slot, library)(like)


def initializer(slot: Slot, library: Any) -> Callable[[Array], Array]:
    """Return what makes a slot's first array from the one that `home_of` gives."""
    if slot.initial is not None:
        return lambda like: library.from_numpy(slot.initial, like)
    if slot.fill is None:
        return lambda like: library.copy(like, slot.dtype)
    # Each half of a complex number has its own slot value.
    fill = slot.fill * (1 + 1j) if "complex" in slot.dtype else slot.fill
    return lambda like: library.full(like, slot.shape, slot.dtype, fill)
