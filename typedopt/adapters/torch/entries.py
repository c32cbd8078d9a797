"""A typed state as torch keeps one: a flat dict of tensors for each parameter. And back.

An entry holds all that its parameter needs, with the clocks and scalars that it shares with
others, since torch's sharding and checkpoints move entries around one by one.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from typedopt.adapters.torch.blueprints import Blueprint, blueprint_for
from typedopt.adapters.torch.groups import CheckedGroups
from typedopt.arrays import Array, describe
from typedopt.arrays.torch import shared_tensor
from typedopt.checkpoint.arrays import require_same
from typedopt.checkpoint.keys import NEW_IN_FORMAT_2, Stored
from typedopt.checkpoint.recoding import goes_with_storage, needs_recoding, recoded, scales_of
from typedopt.checkpoint.rewrapping import carried_keys
from typedopt.checkpoint.roles import ROLE
from typedopt.engine.listing import Listing
from typedopt.errors import CheckpointError
from typedopt.graph import blocks
from typedopt.graph.node import Scope
from typedopt.spec.inventory import summary
from typedopt.spec.roles import Role
from typedopt.spec.slots import Slot
from typedopt.spec.state import AnyState
from typedopt.tracer.template import home_of, initial_array

type Entry = dict[str, Any]

FORMAT, VERSION = "_format", 2
# A preview only shows what the state will be like, and is never adopted. A waiting parameter has
# had no gradient: it carries the clocks, and its own slots are made anew from its weights.
STARTED = "_started"
PREVIEW, RUNNING, WAITING = range(3)
NOTE = "_weights:"  # It starts the keys that a state dict adds about the model.

MAPPINGS = (dict, Mapping)  # The first is the quicker test.
_STEP = Scope.STEP
# Whoever writes these expects the step to read them, as torch's would.
_TORCH_SLOTS = frozenset({"momentum_buffer", "exp_avg", "exp_avg_sq", "square_avg", "acc_delta"})
_CURE = (
    "load the state that this stack had for these parameters, or delete that parameter's entry "
    "to start it afresh"
)


def is_slot(key: object) -> bool:
    """Tell whether a key of an entry is of the form "Layer.Layer/field"."""
    return type(key) is str and "/" in key and not key.startswith(NOTE)


def is_foreign(key: object) -> bool:
    """Tell whether a key of an entry is someone else's, such as a wrapping optimizer's."""
    is_own = type(key) is str and ("/" in key or key.startswith((FORMAT, STARTED, NOTE)))
    return not (is_own or key in _TORCH_SLOTS)


@functools.lru_cache(maxsize=256)
def _foreign_keys(keys: tuple[str, ...]) -> list[str]:
    return list(filter(is_foreign, keys))


def foreign_part(entry: Entry) -> Entry:
    """Return what others keep in an entry."""
    return {key: entry[key] for key in _foreign_keys(tuple(entry))}


def headed(slots: Entry, status: int) -> Entry:
    """Return a leaf's whole entry."""
    return {FORMAT: VERSION, STARTED: status} | slots


def is_started(entry: object, name: str) -> bool:
    """Tell whether an entry holds state. Raise if it is not one that this module can read."""
    if not entry:
        return False
    if not isinstance(entry, MAPPINGS):
        raise CheckpointError(f"the state of parameter {name!r} is {summary(entry)}, not a dict")
    for key in _TORCH_SLOTS.intersection(entry):
        raise CheckpointError(
            f"the state of parameter {name!r} has the key {key!r}, which no step would read; "
            "slots are named like 'Adam/m', and load_state_dict converts those of torch.optim"
        )
    version = entry.get(FORMAT)
    if version is None and not any(map(is_slot, entry)):
        return False
    if version not in (None, 1, VERSION):
        raise CheckpointError(
            f"the state of parameter {name!r} has format {version!r}, but this version of "
            f"typedopt reads formats up to {VERSION}; upgrade typedopt"
        )
    return bool(entry.get(STARTED, RUNNING) != PREVIEW)


def is_waiting(entry: Entry) -> bool:
    """Tell whether an entry belongs to a parameter that has had no gradient."""
    return bool(entry.get(STARTED) == WAITING)


def layer_kinds(keys: Collection[str]) -> list[str]:
    """List the classes of the layers that an entry's keys belong to, outermost first."""
    deepest = max((key.partition("/")[0] for key in keys if is_slot(key)), key=len, default="")
    return [kind for kind in deepest.split(".") if kind and not kind.isdecimal()]


class Assembled:
    """A state, and entries that share its memory.

    Attributes:
        state: The state.
        places: What each key of each leaf's entry stands for.
        remembers: Whether any slot holds something of the weights.
    """

    def __init__(self, blueprint: Blueprint, arrays: list[Array]) -> None:
        self.state: AnyState = blueprint.template.filled(arrays)
        self.places, self.remembers = blueprint.places, blueprint.remembers
        self._arrays, self._blueprint = arrays, blueprint

    def listing(self, leaves: Mapping[str, torch.Tensor]) -> Listing:
        """List the state's arrays, and the leaves that it is for."""
        slots = tuple([array for array in self._arrays if array is not None])
        return Listing(self._blueprint.form, slots, tuple(map(leaves.__getitem__, self.places)))

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        """Each leaf's slots, by its name."""
        views = _views(self.places, self._arrays)
        for name, key, role in self._blueprint.roles:
            views[name][key] = role
        return views


@functools.lru_cache(maxsize=256)
def _sources(
    keys: tuple[object, ...], wanted: tuple[str, ...], partly: bool, first: bool, drop: bool
) -> dict[str, str]:
    """Return the key of an entry from which each wanted one takes its value.

    Args:
        keys: The entry's.
        wanted: The stack's.
        partly: Whether the entry may lack any slot.
        first: Whether it has format 1.
        drop: Whether the entry may have slots that are not wanted.
    """
    found = [str(key) for key in keys if is_slot(key) and not str(key).endswith(ROLE)]
    had, has = layer_kinds(found), layer_kinds(wanted)
    if had != has and had and (drop or had[-1:] == has[-1:]):
        return carried_keys(found, wanted, drop=drop)
    needed = {
        key
        for key in wanted
        if not (partly or goes_with_storage(key) or (first and re.search(r"\.\d", key)))
        and key.rpartition("/")[2] not in NEW_IN_FORMAT_2
    }
    common = {key: key for key in wanted if key in found}
    unknown = {key for key in found if not (key in common or drop or goes_with_storage(key))}
    require_same("slot", common.keys() | unknown, common.keys() | needed)
    return common


def assemble(
    checked: CheckedGroups,
    leaves: dict[str, torch.Tensor],
    entries: Mapping[str, Entry],
    *,
    ours: Mapping[str, Entry],
    roles: Callable[[], Mapping[torch.Tensor, Role]] = dict,
    before: Assembled | None = None,
    copy: bool = False,
    drop: bool = False,
) -> Assembled:
    """Return a state for some leaves. Nothing is changed.

    Args:
        checked: The stack.
        leaves: Parameters and buffers. Those without an entry start afresh.
        entries: Their state so far, which may be that of a stack with other wrappers.
        ours: The entries that the last call returned. With those keys an entry may lack a slot,
            since a hyperparameter may have left zero. Their clocks prevail over those of a
            parameter that has been away.
        roles: Returns the model's, for those that the entries do not.
        before: What the last call returned. Values that a stack brings, such as bounds,
            replace an entry's if they have changed since, and on `copy`.
        copy: Whether to copy even the tensors that could serve as they are.
        drop: Whether to leave out slots that the stack has no place for.
    """
    blueprint, inventory = blueprint_for(checked, leaves, entries, roles)
    slots = blueprint.template.flat.leaves
    arrays: list[Array] = [None] * len(slots)
    numbers = collections.defaultdict[int, dict[int | None, float]](dict)
    read: dict[Hashable, object] = {}  # Entries mostly have one tensor for what they share.
    for name in sorted(entries, key=ours.__contains__, reverse=True):
        entry, wanted = entries[name], blueprint.places[name]
        partly = name in ours and ours[name].keys() <= entry.keys()
        try:
            sources = _sources(tuple(entry), tuple(wanted), partly, entry.get(FORMAT) == 1, drop)
        except ValueError as error:
            raise CheckpointError(f"for parameter {name!r}, {error}") from None
        waiting = is_waiting(entry)
        for key, source in sources.items():
            (slot, index), value = wanted[key], entry[source]
            if slot.scope is _STEP and value is read.get((slot.position, index), read):
                continue
            _check(value, slot, index, source, name)
            if slot.scope is _STEP:
                read[slot.position, index], number = value, value.item()
                first = numbers[slot.position].setdefault(index, number)
                differs = first is not number and repr(first) != repr(number)
                if differs and (name in ours or not ours):
                    label = _label(source, name)
                    raise CheckpointError(f"{label} differs from the other parameters'; {_CURE}")
                continue
            if slot.initial is not None:
                former = before.places.get(name, {}).get(key) if before else None
                if copy or _brings_values(slot, former):
                    continue
            if waiting:
                continue
            if value.dtype is torch.uint8 and not slot.per_block:
                scales_of(entry, source)
            library, like = home_of(slot, inventory)
            if _needs_recoding(value.dtype, slot.dtype):
                for each, stored in recoded(entry, source, key, slot.dtype):
                    arrays[wanted[each].slot.position] = library.from_numpy(stored, like)
            else:
                arrays[slot.position] = beside(
                    value, like, slot.dtype, _label(source, name), copy=copy
                )
    for position, slot in enumerate(slots):
        if arrays[position] is None:
            arrays[position] = initial_array(slot, inventory)
    for position, values in numbers.items():
        _fill(shared_tensor(arrays[position]), values)
    return Assembled(blueprint, arrays)


def _brings_values(slot: Slot, before: Stored | None) -> bool:
    old = before.slot.initial if before else None
    return not (old is None or slot.initial is None or np.array_equal(old, slot.initial, True))


def _fill(tensor: torch.Tensor, numbers: Mapping[int | None, float]) -> None:
    indices = torch.tensor([index or 0 for index in numbers], device=tensor.device)
    tensor.view(-1)[indices] = tensor.new_tensor(list(numbers.values()))


def _views(places: Mapping[str, Mapping[str, Stored]], arrays: list[Array]) -> dict[str, Entry]:
    @functools.cache
    def parts(position: int) -> tuple[torch.Tensor, ...]:
        return shared_tensor(arrays[position]).unbind()

    @functools.cache
    def whole(position: int) -> torch.Tensor:
        # The state's own object must not be the one to which a user gives other storage.
        return shared_tensor(arrays[position]).detach()

    def view(slot: Slot, index: int | None) -> torch.Tensor:
        if slot.scope is not Scope.STEP:
            return shared_tensor(arrays[slot.position])
        return whole(slot.position) if index is None else parts(slot.position)[index]

    return {
        name: {key: view(*place) for key, place in keys.items()} for name, keys in places.items()
    }


def _check(value: object, slot: Slot, index: int | None, key: str, name: str) -> None:
    shape = slot.shape if index is None else ()
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        raise CheckpointError(
            f"{_label(key, name)} is {summary(value)}, not a dense tensor; {_CURE}"
        )
    if value.shape != shape or not _are_of_a_kind(value.dtype, slot.dtype):
        raise CheckpointError(
            f"{_label(key, name)} is {value.dtype} of shape {tuple(value.shape)} where "
            f"{slot.dtype} of shape {shape} was expected; {_CURE}"
        )


@functools.cache
def _are_of_a_kind(found: torch.dtype, wanted: str) -> bool:
    kind = ("float" in wanted, "complex" in wanted)
    return (found.is_floating_point, found.is_complex) == kind or _needs_recoding(found, wanted)


@functools.cache
def _needs_recoding(found: torch.dtype, wanted: str) -> bool:
    return needs_recoding(str(found).removeprefix("torch."), wanted)


def _label(key: str, name: str) -> str:
    return f"{key!r} of parameter {name!r}"


def beside(value: torch.Tensor, like: Array, dtype: str, label: str, *, copy: bool) -> Array:
    """Return values on a parameter's device, and spread like it if they have its shape."""
    are_plain = type(value) is torch.Tensor and type(like) in (torch.Tensor, nn.Parameter)
    if are_plain and (value.dtype, value.device) == (getattr(torch, dtype), like.device):
        if not copy:
            return value
        if value.shape == like.shape:
            if value.is_contiguous() and like.is_contiguous():  # This takes half the time.
                return value.clone()
            return torch.empty_like(like, dtype=value.dtype).copy_(value)
    found, param = describe(value), describe(like)
    assert found is not None
    assert param is not None
    library = param.library
    is_divided = found.shape == param.shape or dtype == blocks.DTYPE
    spread = param.spread.of_shape(found.shape) if param.spread and is_divided else None
    wanted = (library.storage(dtype, param.device), param.device, spread)
    if not copy and (found.dtype, found.device, found.spread) == wanted:
        return value
    if spread and not found.spread:
        value = library.from_numpy(found.library.to_numpy(value), like)
    elif found.spread != spread:
        raise CheckpointError(
            f"{label} is {found.spread}, but the parameter is {spread or 'not distributed'}; "
            "save and load with torch.distributed.checkpoint, which can reshard"
        )
    return library.full(like, found.shape, dtype, 0).copy_(value)
