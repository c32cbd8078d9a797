"""Name a state's arrays by layer, field and leaf, so that no order of anything matters."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from typedopt import trees
from typedopt.errors import TreeError
from typedopt.spec.inventory import Inventory
from typedopt.spec.layers import Layer, inner_optimizers, layers
from typedopt.spec.slots import Slot
from typedopt.spec.state import (
    APPLIED,
    COUNTS,
    STEP,
    AnyState,
    clock_of,
    inner_states,
    shares_of,
    split,
    state_layers,
)
from typedopt.tracer.template import Template, template_of

# A store of format 1 lacks these fields, and they then have their initial values.
NEW_IN_FORMAT_2 = frozenset({"_share", "moved_at"})
SCALES = "_block_scales"  # It ends the name of the field for the scales of a slot in 8 bits.


class Stored(NamedTuple):
    """What a key stands for: a whole slot, or one entry of a clock or of the shares."""

    slot: Slot
    entry: int | None = None


def stored_field(field: str, slot: Slot) -> str:
    """Return the name under which one of a field's slots is stored."""
    return field + SCALES if slot.per_block else field


def require_distinct_names(inventory: Inventory) -> None:
    """Raise if two leaves have the same name."""
    for name, count in collections.Counter(inventory.flat.names).items():
        if count > 1:
            raise TreeError(
                f"{count} parameters are named {name!r}, and checkpoints go by name; rename one"
            )


def layer_keys(optimizer: Layer, template: Template, inventory: Inventory) -> list[str]:
    """Name each layer, outermost first, by the classes that lead to it.

    Layers side by side, such as groups, are numbered in the order of their leaves' names.
    """
    return list(_keys_from(optimizer, template.state, "", inventory.flat.names))


def layer_keys_for(optimizer: Layer, inventory: Inventory) -> list[str]:
    """Do as `layer_keys`, with a template only if there are layers side by side."""
    every = list(layers(optimizer))
    if any(len(inner_optimizers(each)) > 1 for each in every):
        return layer_keys(optimizer, template_of(optimizer, inventory), inventory)
    return list(itertools.accumulate((type(each).__name__ for each in every), "{}.{}".format))


def _keys_from(layer: Layer, state: AnyState, above: str, names: Sequence[str]) -> Iterator[str]:
    key = above + type(layer).__name__
    yield key
    inner = list(zip(inner_optimizers(layer), inner_states(state), strict=True))

    def rank(index: int) -> tuple[list[str], list[str]]:
        leaves = sorted(names[leaf] for leaf in clock_of(inner[index][1]).counted)
        return leaves, [type(each).__name__ for each in layers(inner[index][0])]

    order = sorted(range(len(inner)), key=rank)
    for number, index in sorted(enumerate(order), key=lambda each: each[1]):
        yield from _keys_from(
            *inner[index], f"{key}.{number}." if len(inner) > 1 else f"{key}.", names
        )


def stored_keys(optimizer: Layer, template: Template, inventory: Inventory) -> dict[str, Stored]:
    """Return each key of a state, which is "layer/field" or "layer/field/leaf"."""
    require_distinct_names(inventory)
    found = {}
    names = inventory.flat.names
    keys = layer_keys(optimizer, template, inventory)
    for layer, state in zip(keys, state_layers(template.state), strict=True):
        clock: Slot = clock_of(state)
        found[f"{layer}/_step"] = Stored(clock, STEP)
        found[f"{layer}/_applied"] = Stored(clock, APPLIED)
        for entry, leaf in enumerate(clock.counted or (), COUNTS):
            found[f"{layer}/_count/{names[leaf]}"] = Stored(clock, entry)
        if shares := shares_of(state):
            for entry, leaf in enumerate(shares.counted):
                found[f"{layer}/_share/{names[leaf]}"] = Stored(shares, entry)
        elsewhere = {"_clock", "_shares", *split(state)[1]}
        for field in (f.name for f in attrs.fields(type(state)) if f.name not in elsewhere):
            for slot in filter(None, trees.flatten(getattr(state, field)).leaves):
                key = f"{layer}/{stored_field(field, slot)}"
                key += "" if slot.leaf is None else f"/{names[slot.leaf]}"
                if found.setdefault(key, Stored(slot)).slot is not slot:
                    raise TreeError(f"{type(state).__name__}.{field} must hold one slot per leaf")
    return found
