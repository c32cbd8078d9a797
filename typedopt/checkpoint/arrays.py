"""A state as a flat dict of named arrays, and back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import cast

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt import trees
from typedopt.api.optimizer import Optimizer
from typedopt.arrays import NUMPY, Array, Layout, describe, library_of
from typedopt.checkpoint.container import Contents
from typedopt.checkpoint.keys import (
    NEW_IN_FORMAT_2,
    Stored,
    layer_keys,
    layer_keys_for,
    stored_keys,
)
from typedopt.checkpoint.roles import ROLE, roles_from_arrays, roles_to_arrays
from typedopt.engine.transfers import beside
from typedopt.errors import TreeError
from typedopt.graph.node import Scope
from typedopt.spec.inventory import STATE_CURE, Inventory, slot_layout, summary, survey
from typedopt.spec.slots import Slot
from typedopt.spec.stack import Stack
from typedopt.spec.state import AnyState
from typedopt.tracer.template import (
    home_of,
    initial_array,
    template_for,
    template_like,
)

_CURE = "load it with the optimizer and the parameters that it was saved with"


def state_to_arrays(optimizer: Optimizer, state: AnyState, params: object) -> dict[str, Array]:
    """Return a state's own arrays, not copies, under keys that go by the leaves' names.

    Each entry of a clock or of the shares comes apart, as a NumPy array with no axes.
    """
    return layers_and_arrays(optimizer, state, params)[1]


def layers_and_arrays(
    optimizer: Optimizer, state: AnyState, params: object
) -> tuple[list[str], dict[str, Array]]:
    """Return `layer_keys` and `state_to_arrays`, which need the same template."""
    inventory = survey(params)
    template = template_like(Stack(optimizer), inventory, state)
    structure, names, slots = template.flat
    values = trees.leaves_like(structure, state, "state", STATE_CURE)
    for position, (name, slot) in enumerate(zip(names, slots, strict=True)):
        values[position] = beside(values[position], slot, inventory)
        layout = slot_layout(values[position], slot, None, name)
        if layout and slot.counted is not None:
            values[position] = layout.library.to_numpy(values[position]).astype(slot.dtype)
    names = layer_keys(optimizer, template, inventory)
    return names, roles_to_arrays(names, state) | {
        key: values[slot.position] if entry is None else values[slot.position][entry, ...]
        for key, (slot, entry) in stored_keys(optimizer, template, inventory).items()
    }


def state_from_arrays(
    optimizer: Optimizer, arrays: Mapping[str, Array], params: object, config: object = None
) -> AnyState:
    """Make a state beside `params` from copies of what `state_to_arrays` returned.

    The arrays may be of any library. Each is looked up once, so they can be read on demand.
    `config` is the optimizer's, if it was stored beside them.
    """
    inventory = survey(params)
    names = layer_keys_for(optimizer, inventory)
    return state_of_layers(optimizer, names, arrays, inventory, config)


def state_of_layers(
    optimizer: Optimizer,
    names: list[str],
    arrays: Mapping[str, Array],
    inventory: Inventory,
    config: object,
) -> AnyState:
    """Do as `state_from_arrays`, given the `layer_keys`."""
    inventory = attrs.evolve(
        inventory, recorded=lambda number: roles_from_arrays(names[number], arrays, config)
    )
    saved = {tuple(key.split("/", 2)[:2]) for key in arrays}
    template = template_for(
        Stack(optimizer), inventory, lambda n, field: (names[n], field) in saved
    )
    wanted = stored_keys(optimizer, template, inventory)
    lacking = NEW_IN_FORMAT_2.difference(*saved)
    added = {
        key: np.array(slot.fill, slot.dtype)
        for key, (slot, _) in wanted.items()
        if key.split("/")[1] in lacking and (key.split("/")[0], "_step") in saved
    }
    slots = {key for key in arrays if key.split("/")[1:2] != [ROLE]}
    _require_same_keys({*slots, *added}, wanted.keys())
    leaves: list[Array] = [None] * len(template.flat.leaves)
    clocks = {slot.position: slot for slot, entry in wanted.values() if entry is not None}
    entries = {position: np.empty(slot.shape, slot.dtype) for position, slot in clocks.items()}
    dtypes = {slot.position: _storage(slot, inventory) for slot in template.flat.leaves if slot}
    for key, place in wanted.items():
        slot = place.slot
        if isinstance(arrays, Contents) and slot.scope >= Scope.ELEMENT and slot.initial is None:
            _checked(key, arrays.outline(key), place, dtypes[slot.position])
            leaves[slot.position] = arrays.load(key, *home_of(slot, inventory))
            continue
        values = _checked(
            key, added[key] if key in added else arrays[key], place, dtypes[place.slot.position]
        )
        if place.slot.initial is not None:  # They are the optimizer's, which may be another now.
            leaves[place.slot.position] = initial_array(place.slot, inventory)
        elif place.entry is None:
            leaves[place.slot.position] = _at_home(values, place.slot, inventory)
        else:
            entries[place.slot.position][place.entry] = values
    for position, slot in clocks.items():
        leaves[position] = _at_home(entries[position].astype(dtypes[position]), slot, inventory)
    return template.filled(leaves)


def require_like(label: str, values: NDArray[np.generic], shape: object, dtype: str) -> None:
    """Raise unless a saved array has the shape and dtype that are wanted."""
    if values.shape != shape or NUMPY.describe(values).dtype != dtype:
        raise TreeError(
            f"{label} was saved as {values.dtype.name} of shape {values.shape}, "
            f"but is now {dtype} of shape {shape}; {_CURE}"
        )


def require_same(what: str, saved: Collection[str], wanted: Collection[str]) -> None:
    """Raise unless two sets of names are equal."""
    problems = []
    for verb, names in [("lacks", {*wanted} - {*saved}), ("has the unknown", {*saved} - {*wanted})]:
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            problems.append(f"{verb} {what} {', '.join(map(repr, sorted(names)[:3]))}{more}")
    if problems:
        raise TreeError(f"the checkpoint {', and '.join(problems)}; {_CURE}")


def _require_same_keys(saved: Collection[str], wanted: Collection[str]) -> None:
    """Name the broadest difference: in the layers, then in the slots, then in the leaves."""
    if saved != wanted:
        for what, depth in [("layer", 1), ("slot", 2)]:
            heads = [{"/".join(k.split("/")[:depth]) for k in keys} for keys in (saved, wanted)]
            require_same(what, *heads)
        require_same("array", saved, wanted)


def _checked(key: str, array: Array, place: Stored, dtype: str) -> NDArray[np.generic]:
    source, slot = library_of(array), place.slot
    if source is None:
        raise TreeError(f"state {key!r} was saved as {summary(array)}, not an array; {_CURE}")
    values = source.to_numpy(array)
    # Counts and scalars are as wide as each library allows, so they convert between libraries.
    if slot.scope in (Scope.STEP, Scope.LEAF) and values.dtype.kind == np.dtype(dtype).kind:
        values = values.astype(dtype, copy=False)
    require_like(f"state {key!r}", values, slot.shape if place.entry is None else (), dtype)
    return values


def _storage(slot: Slot, inventory: Inventory) -> str:
    library, like = home_of(slot, inventory)
    dtype: str = library.storage(slot.dtype, cast("Layout", describe(like)).device)
    return dtype


def _at_home(values: NDArray[np.generic], slot: Slot, inventory: Inventory) -> Array:
    library, like = home_of(slot, inventory)
    return library.from_numpy(values, like)
