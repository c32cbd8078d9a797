"""Run an optimizer's own `init` on placeholders, and make real states from the result."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import attrs

from typedopt.backends.libraries import NUMPY, Array, library_of
from typedopt.core import slots, trees
from typedopt.core.grad import Grad
from typedopt.core.model import Model, survey
from typedopt.core.slots import Slot
from typedopt.core.sparse import RowsLeaf
from typedopt.core.stack import Stack, inner_optimizers, path
from typedopt.core.state import (
    COUNTS,
    AnyState,
    State,
    clock_of,
    inner_states,
    split,
    state_layers,
    with_fields,
)
from typedopt.errors import RuleError
from typedopt.graph.node import Scope
from typedopt.graph.precision import HALVES, RESIDUAL

if TYPE_CHECKING:
    from typedopt.core.optimizer import Optimizer

_on_placeholders = contextvars.ContextVar("on_placeholders", default=False)


@attrs.frozen
class Template:
    """A state with a `Slot` for each array."""

    state: AnyState
    flat: trees.Flat

    def filled(self, arrays: Iterable[Array]) -> AnyState:
        """Return a real state, given what goes at each of the template's leaves."""
        arrays = list(arrays)
        for library in filter(None, set(map(library_of, arrays))):
            library.adopt([Grad, RowsLeaf, *map(type, state_layers(self.state))])
        return trees.unflatten(self.state, self.flat.structure, arrays)


def public_init(own_init: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap an optimizer's own `init`, so that users get a real state from it."""

    @functools.wraps(own_init)
    def init(self: Optimizer, params: object) -> AnyState:
        if _on_placeholders.get():
            return _layer(self, own_init, params)
        model = survey(params)
        model.refuse_sharing()
        template = template_of(self, model)
        return template.filled(initial_array(slot, model) for slot in template.flat.leaves)

    return init


def _layer(optimizer: Optimizer, own_init: Callable[[Any, Any], Any], params: object) -> AnyState:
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
    unfrozen = {None, *counted}
    own = {
        field: slots.map_slots(lambda slot: slot if slot.leaf in unfrozen else None, value)
        for field, value in split(state)[0].items()
    }
    clock = Slot(Scope.STEP, (COUNTS + len(counted),), "int64", 0, counted=tuple(counted))
    return with_fields(state, _clock=clock, **own)


def template_of(optimizer: Optimizer, model: Model) -> Template:
    """Return what an optimizer's state for some parameters is like."""
    token = _on_placeholders.set(True)
    try:
        state = optimizer.init(model.placeholders())
    finally:
        _on_placeholders.reset(token)
    state = with_fields(state, _residual=_residuals(model, clock_of(state).counted))
    structure, names, leaves = trees.flatten(state, "state")
    leaves = [slot and attrs.evolve(slot, position=at) for at, slot in enumerate(leaves)]
    return Template(trees.unflatten(state, structure, leaves), trees.Flat(structure, names, leaves))


def _residuals(model: Model, trained: tuple[int, ...]) -> object:
    halves = {leaf for leaf in trained if model.layouts[leaf].dtype in HALVES}

    def residual(slot: Slot) -> Slot | None:
        return attrs.evolve(slot, dtype=RESIDUAL.dtype, fill=0) if slot.leaf in halves else None

    return slots.map_slots(residual, model.placeholders()) if halves else None


def template_for(stack: Stack, model: Model, has_slot: Callable[[int, str], bool]) -> Template:
    """Return the template for a state that already exists.

    It may have a slot that a new state would lack, if a hyperparameter has since become zero.

    Args:
        stack: The optimizer.
        model: The parameters.
        has_slot: Tells whether the layer with this number has a value in this field.
    """
    template = template_of(stack.optimizer, model)
    fuller = {
        number
        for number, layer in enumerate(state_layers(template.state))
        for field, value in split(layer)[0].items()
        if value is None and has_slot(number, field)
    }
    if not fuller:
        return template
    nonzero = stack.substituted(lambda _, each: each.value or (0.5 if each.layer in fuller else 0))
    return template_of(nonzero, model)


def home_of(slot: Slot, model: Model) -> tuple[Any, Array]:
    """Return the library that a slot belongs to, and an array on its device."""
    if slot.leaf is not None:
        return model.layouts[slot.leaf].library, model.flat.leaves[slot.leaf]
    for leaf, layout in model.layouts.items():
        if layout.library.keeps_scalars(layout):
            return layout.library, model.flat.leaves[leaf]
    return NUMPY, 0.0


def initial_array(slot: Slot | None, model: Model) -> Array:
    """Return what a slot holds before the first update."""
    if slot is None:
        return None
    library, like = home_of(slot, model)
    if slot.fill is None:
        return library.copy(like, slot.dtype)
    # Each half of a complex number has its own slot value.
    fill = slot.fill * (1 + 1j) if "complex" in slot.dtype else slot.fill
    return library.full(like, slot.shape, slot.dtype, fill)
