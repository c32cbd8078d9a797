"""What schedules such as `ReduceOnPlateau` have learnt, which lives outside the state."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import attrs

from typedopt.api.optimizer import Optimizer
from typedopt.checkpoint.config import Json, to_plain
from typedopt.errors import TreeError
from typedopt.schedules import PROGRESS
from typedopt.spec.layers import Layer
from typedopt.spec.rebuilding import rebuilt, unchecked
from typedopt.spec.schedule import Schedule

O = TypeVar("O", bound=Optimizer)
type Progress = Mapping[str, Mapping[str, object]]


def progress_of(optimizer: Optimizer, layer_keys: list[str]) -> dict[str, dict[str, Json]]:
    """Return the fields marked `PROGRESS` of each schedule that is no longer as it began."""
    found = {}

    def note(key: str, schedule: Schedule) -> Schedule:
        if not _is_fresh(schedule):
            found[key] = {
                each.alias: to_plain(getattr(schedule, each.name), key)
                for each in _marked(schedule)
            }
        return schedule

    _map_schedules(note, optimizer, layer_keys)
    return found


def with_progress(optimizer: O, layer_keys: list[str], saved: Progress) -> O:
    """Return an optimizer whose schedules have made the saved progress."""

    def resume(key: str, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, **{k: _frozen(v) for k, v in saved.get(key, {}).items()})

    return _map_schedules(resume, optimizer, layer_keys)


def refuse_reset(optimizer: Optimizer, layer_keys: list[str], saved: Progress) -> None:
    """Raise if a schedule that had made progress is about to start again."""

    def check(key: str, schedule: Schedule) -> Schedule:
        if key in saved and _is_fresh(schedule):
            raise TreeError(
                f"the schedule {key!r} had reached {saved[key]}, but this one would start again; "
                "first call optimizer = resume_schedules(path, optimizer, params)"
            )
        return schedule

    _map_schedules(check, optimizer, layer_keys)


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _marked(schedule: Schedule) -> list[attrs.Attribute[object]]:
    return [f for f in attrs.fields(type(schedule)) if f.metadata.keys() >= PROGRESS.keys()]


def _is_fresh(schedule: Schedule) -> bool:
    defaults = {f.name: f.default for f in _marked(schedule) if f.default is not attrs.NOTHING}
    return all(getattr(schedule, name) == default for name, default in defaults.items())


def _map_schedules(
    function: Callable[[str, Schedule], Schedule], optimizer: O, layer_keys: list[str]
) -> O:
    """Apply a function to each schedule with marked fields.

    Its key is its hyperparameter and its class, so it is still found once a warmup is around it.
    """
    seen: collections.Counter[str] = collections.Counter()

    def in_field(field: str, _: int, schedule: Schedule) -> Schedule:
        if not _marked(schedule):
            return schedule
        key = f"{field}/{type(schedule).__name__}"
        seen[key] += 1
        return function(f"{key}/{seen[key]}", schedule)

    def in_layer(number: int, layer: Layer) -> Layer:
        changes = {}
        for field in attrs.fields(type(layer)):
            old = getattr(layer, field.name)
            edit = functools.partial(in_field, f"{layer_keys[number]}/{field.name}")
            if (new := rebuilt(old, Schedule, edit)) is not old:
                changes[field.name] = new
        return unchecked(layer, **changes) if changes else layer

    return rebuilt(optimizer, Layer, in_layer)
