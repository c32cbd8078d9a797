"""What schedules such as `ReduceOnPlateau` have learnt, which lives outside the state."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import attrs

from typedopt.checkpoint.config import Json, to_plain
from typedopt.core.hyper import Configured
from typedopt.core.optimizer import Optimizer
from typedopt.core.schedule import Schedule
from typedopt.errors import TreeError
from typedopt.schedules import PROGRESS

O = TypeVar("O", bound=Optimizer)
Progress: TypeAlias = Mapping[str, Mapping[str, object]]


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
    remaining = iter(layer_keys)
    seen: collections.Counter[str] = collections.Counter()

    def visit(value: Any, key: str) -> Any:
        if isinstance(value, tuple):
            items = tuple(visit(item, key) for item in value)
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        if not isinstance(value, Configured):
            return value
        layer = next(remaining) if isinstance(value, Optimizer) else None
        changes = {}
        for field in attrs.fields(type(value)):
            old = getattr(value, field.name, None)
            if (new := visit(old, f"{layer}/{field.name}" if layer else key)) is not old:
                changes[field.alias] = new
        value = attrs.evolve(value, **changes) if changes else value
        if isinstance(value, Schedule) and _marked(value):
            key = f"{key}/{type(value).__name__}"
            seen[key] += 1
            return function(f"{key}/{seen[key]}", value)
        return value

    result: O = visit(optimizer, "")
    return result
