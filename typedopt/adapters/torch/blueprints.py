"""What a stack's state for some tensors is like, and where each part of it goes in their entries.

Working that out takes several times as long as making the state, so the last few are remembered.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from typedopt.adapters.torch.groups import CheckedGroups
from typedopt.adapters.torch.roles import role_entries, with_roles
from typedopt.adapters.torch.routes import chooses_by_name
from typedopt.checkpoint.keys import Stored, stored_keys
from typedopt.engine.listing import Form, form_of
from typedopt.spec.inventory import Inventory, survey
from typedopt.spec.layers import layers
from typedopt.spec.roles import Role
from typedopt.tracer.roles import records
from typedopt.tracer.template import Template, template_for

_HEADER = operator.attrgetter("shape", "dtype", "device")
_LAYOUT = operator.attrgetter("layout")
_PLAIN = {torch.Tensor, nn.Parameter, torch.strided}


class Blueprint(NamedTuple):
    """A state without its arrays. It holds none of the model's.

    Attributes:
        template: The state's slots.
        places: For each leaf by name, each key of its entry and what that stands for.
        roles: The name, key and value of each role that the entries keep.
        remembers: Whether any slot holds something of the weights.
        form: What the engine knows such a state by.
        inventory: The leaves' names and layouts.
        asked: For each layer and field that may have a slot or not, whether it has.
    """

    template: Template
    places: dict[str, dict[str, Stored]]
    roles: list[tuple[str, str, torch.Tensor]]
    remembers: bool
    form: Form
    inventory: Inventory
    asked: dict[tuple[int, str], bool]


def blueprint_for(
    checked: CheckedGroups,
    leaves: dict[str, torch.Tensor],
    entries: Mapping[str, Mapping[str, object]],
    roles: Callable[[], Mapping[torch.Tensor, Role]],
) -> tuple[Blueprint, Inventory]:
    """Check some leaves, and describe a state with the slots and roles that their entries have."""
    stack = checked.stack
    kinds = [type(layer).__name__ for layer in layers(stack.optimizer)]

    def has_slot(layer: int, field: str) -> bool:
        mine = (entry for name, entry in entries.items() if layer in checked.routes[name].numbers)
        return any(str(key).endswith(f"{kinds[layer]}/{field}") for key in set().union(*mine))

    key = _key(checked, leaves)
    last = [] if key is None else _last(key)
    for known in last:
        if all(has_slot(*field) == answer for field, answer in known.asked.items()):
            flat = known.inventory.flat
            flat = flat._replace(leaves=list(map(leaves.__getitem__, flat.names)))
            inventory = Inventory(leaves, flat, known.inventory.layouts)
            if _may_share(inventory):
                survey(leaves).refuse_sharing()
            return known, inventory
    inventory = with_roles(survey(leaves), stack.optimizer, entries, roles)
    inventory.refuse_sharing()
    asked: dict[tuple[int, str], bool] = {}
    template = template_for(stack, inventory, lambda *of: asked.setdefault(of, has_slot(*of)))
    slots = list(filter(None, template.flat.leaves))
    new = Blueprint(
        template,
        _places(checked, template, inventory),
        list(role_entries(stack.optimizer, template, inventory)),
        any(slot.remembers for slot in slots),
        form_of(template.flat, inventory.flat),
        Inventory(None, inventory.flat._replace(leaves=[]), inventory.layouts),
        asked,
    )
    # Roles come from the model and the entries, and initial values may be as large as the model.
    if not records(template.state) and all(slot.initial is None for slot in slots):
        last[:] = [new]
    return new, inventory


@functools.lru_cache(maxsize=8)
def _last(_: Hashable) -> list[Blueprint]:
    """Return the room for a key's last blueprint."""
    return []


def _key(checked: CheckedGroups, leaves: dict[str, torch.Tensor]) -> Hashable | None:
    """Return all that `init` can see, unless holding on to that might keep a model alive."""
    stack, tensors = checked.stack, leaves.values()
    are_plain = {*map(type, tensors), *map(_LAYOUT, tensors)} <= _PLAIN
    if stack.transient or stack.scheduled or not are_plain:
        return None
    values = tuple(each.value for each in stack.settings.values())
    headers = (*map(_HEADER, tensors), *map(torch.Tensor.stride, tensors))
    return stack.key, values, tuple(leaves), headers


def _may_share(inventory: Inventory) -> bool:
    lengths = [layout.span[1] for layout in inventory.layouts.values()]
    spans = sorted(zip(map(torch.Tensor.data_ptr, inventory.flat.leaves), lengths, strict=True))
    return any(start + length > after for (start, length), (after, _) in itertools.pairwise(spans))


def _places(
    checked: CheckedGroups, template: Template, inventory: Inventory
) -> dict[str, dict[str, Stored]]:
    """Return each key of each leaf's entry, and what that stands for."""
    stack = checked.stack.optimizer
    found = [
        (key.split("/", 2), place) for key, place in stored_keys(stack, template, inventory).items()
    ]
    members: dict[str, list[str]] = {}
    for (layer, field, *leaf), _ in found:
        members.setdefault(layer, []).extend(leaf if field == "_count" else ())
    # A parameter has one route, so optimizers side by side need no numbers. If it passes through
    # several of one class, all but the last have theirs.
    routers = "|".join(type(each).__name__ for each in layers(stack) if chooses_by_name(each))
    short = {layer: re.sub(r"[.][0-9]+[.]", ".", layer) for layer in members}
    last = {(short[layer], name): layer for layer, names in members.items() for name in names}
    places: dict[str, dict[str, Stored]] = {name: {} for name in inventory.flat.names}
    for (layer, field, *leaf), place in found:
        key = f"{short[layer]}/{field}"
        for name in leaf or members[layer]:
            if last[short[layer], name] == layer:
                places[name][key] = place
            else:
                numbered = re.sub(rf"\b({routers or '/'})[.][0-9]+[.]", r"\1.", layer)
                places[name][f"{numbered}/{field}"] = place
    return places
