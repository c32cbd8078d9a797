"""What a state dict says about the model: its weights' fingerprints, and its buffers' state.

All of it is inside parameters' entries, since `torch.distributed.checkpoint` keeps nothing else.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from typedopt.adapters.torch import subclasses
from typedopt.adapters.torch.driver import Driver
from typedopt.adapters.torch.entries import FORMAT, NOTE, Entry, beside, is_started
from typedopt.adapters.torch.fingerprints import ABSENT, ANY
from typedopt.adapters.torch.groups import CheckedGroups
from typedopt.adapters.torch.weights import Memo
from typedopt.arrays.torch import inference_mode
from typedopt.errors import CheckpointError
from typedopt.spec.inventory import summary

# The fingerprints of the training weights and of the evaluation point, and those weights.
_TRAINED, _SHOWN, _KEPT = (f"{NOTE}{each}" for each in ("trained", "shown", "training"))
_BUFFER = f"{NOTE}buffer:"  # A buffer's name follows, a colon, and a key of its own entry.
_TRAINING = "training"


def annotated(driver: Driver) -> dict[Any, Entry]:
    """Return copies of the entries with the notes, if there are any.

    A distributed checkpoint loads only the keys that the new optimizer shows it, so for one, every
    note that there could be is there.
    """
    shelf, weights = driver.shelf, driver.weights
    if not (weights.remembers or weights.memos or driver.routes.has_point):
        return {}
    entries = {param: dict(shelf.entries[param]) for param in shelf.shown}
    memos, kept = weights.saved(entries)
    with_room = driver.members.everyone and driver.routes.has_point
    for param, memo in memos.items():
        entries[param] |= {_TRAINED: memo.trained, _SHOWN: memo.shown}
        if memo.kept is not None or with_room:
            entries[param][_KEPT] = param.detach().clone() if memo.kept is None else memo.kept
    host = next((p for p in entries if p.requires_grad), next(iter(entries), None))
    if host is not None:
        kept = kept or (weights.copied_buffers() if with_room else {})
        for name in driver.model.buffers:
            entry = driver.buffer_entries.get(name, {})
            entry = entry | {_TRAINING: kept[name]} if name in kept else entry
            entries[host] |= {f"{_BUFFER}{name}:{key}": value for key, value in entry.items()}
    return entries


def announce(driver: Driver) -> None:
    """Put the notes' keys in the entries, where a flattened checkpoint looks for them."""
    for param, entry in annotated(driver).items():
        for key in entry.keys() - driver.shelf.entries[param].keys():
            driver.shelf.entries[param][key] = ABSENT


class Notes(NamedTuple):
    """The notes of a state dict, checked and copied.

    Attributes:
        memos: For each parameter that has state.
        kept_buffers: The buffers that go with the training weights.
        buffer_entries: The buffers' state, which is not copied.
    """

    memos: dict[torch.Tensor, Memo]
    kept_buffers: dict[str, torch.Tensor]
    buffer_entries: dict[str, Entry]


def read(
    driver: Driver, checked: CheckedGroups, entries: Mapping[str, Entry], *, drop: bool
) -> Notes:
    """Take the notes from some parameters' saved entries."""
    notes = Notes({}, {}, {})
    for name, entry in entries.items():
        if not is_started(entry, name):
            continue
        entry = {} if entry.get(FORMAT) == 1 else entry
        param = checked.params[name]
        memo = Memo(entry.get(_TRAINED, ANY), entry.get(_SHOWN, ABSENT), loaded=True)
        if memo.shown != ABSENT:
            memo.kept = _kept(entry.get(_KEPT), param, name)
        notes.memos[param] = memo
        for key, value in entry.items():
            if type(key) is str and key.startswith(_BUFFER):
                path, _, own = key.removeprefix(_BUFFER).rpartition(":")
                notes.buffer_entries.setdefault(path, {})[own] = value
    evaluating = any(memo.kept is not None for memo in notes.memos.values())
    for name, entry in notes.buffer_entries.items():
        kept, buffer = entry.pop(_TRAINING, None), driver.model.buffers.get(name)
        if buffer and kept is not None and evaluating:
            notes.kept_buffers[name] = kept.to(buffer.owner.device, copy=True)
        if buffer is None and not drop and (entry or evaluating):
            raise CheckpointError(
                f"the checkpoint has state for the buffer {name!r}, which this optimizer does not "
                "know; give TorchOptimizer the module, or pass drop=True to go on without"
            )
    return notes


def _kept(value: object, param: torch.Tensor, name: str) -> torch.Tensor:
    if value is None:
        raise CheckpointError(
            f"the checkpoint was taken while {name!r} held the evaluation point, but its training "
            "weights were not loaded; with torch.distributed.checkpoint, use get_state_dict"
        )
    label = f"the training weights of parameter {name!r}"
    is_lazy = torch.nn.parameter.is_lazy(param)
    if not isinstance(value, torch.Tensor) or not (is_lazy or value.shape == param.shape):
        raise CheckpointError(f"{label} are {summary(value)}, and not of its shape")
    if is_lazy or subclasses.is_opaque(param):
        return value.detach().clone()
    with inference_mode(enabled=False), torch.no_grad():
        kept: torch.Tensor = beside(value, param, str(value.dtype)[6:], label, copy=True)
    return kept
