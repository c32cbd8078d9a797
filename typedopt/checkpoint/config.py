"""Optimizers as plain JSON values."""

from __future__ import annotations

import enum
import math
import reprlib
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from typedopt.api.editing import did_you_mean
from typedopt.api.optimizer import Optimizer
from typedopt.checkpoint.classes import class_named, name_of
from typedopt.errors import HyperparameterError
from typedopt.spec.hyper import Configured, fields_of, unaliased
from typedopt.spec.schedule import Schedule
from typedopt.trees import MAX_DEPTH

type Json = bool | int | float | str | list[Json] | dict[str, Json] | None

CLASS = "class"  # A keyword, so no field has this name.


def to_config(optimizer: Optimizer) -> dict[str, Json]:
    """Describe a stack and its schedules in plain JSON values, which `from_config` turns back."""
    return _describe(optimizer)


def from_config(
    config: Mapping[Any, object], *, classes: Iterable[type[Configured]] = ()
) -> Optimizer:
    """Make the optimizer that a config describes. Nothing that it names is imported.

    Args:
        config: The name of a class under "class", and its arguments under their own names.
        classes: Optimizers and schedules to use for their names. Others need only be defined.
    """
    optimizer = _build(config, _Place(), tuple(classes))
    if not isinstance(optimizer, Optimizer):
        _Place().refuse(f"{type(optimizer).__name__} is not an optimizer")
    return optimizer


def _arguments(kind: type[Configured]) -> dict[str, attrs.Attribute[object]]:
    return {field.alias: field for field in attrs.fields(kind) if field.init}


def _describe(configured: Configured) -> dict[str, Json]:
    kind = type(configured)
    config: dict[str, Json] = {CLASS: name_of(kind)}
    numeric = {field.name for field in fields_of(kind) if field.interval is not None}
    for key, field in _arguments(kind).items():
        value = getattr(configured, field.name)
        if field.name in numeric and isinstance(value, float) and math.isinf(value):
            value = str(value)  # JSON has no infinity.
        config[key] = to_plain(value, f"{kind.__name__}.{key}")
    return config


def to_plain(value: object, label: str) -> Json:
    """Return a field's value as JSON values. `label` is what an error calls the field."""
    if isinstance(value, Configured):
        return _describe(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        return [to_plain(item, label) for item in value]
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    cure = "use a Schedule" if callable(value) else "use finite numbers, strings or tuples"
    raise HyperparameterError(f"{label} holds {value!r}, which a config cannot describe; {cure}")


@attrs.frozen
class _Place:
    """Where a value is in a config: its name in an error, and how many values it is inside."""

    name: str = "config"
    depth: int = 0

    def inside(self, step: str) -> _Place:
        if self.depth >= MAX_DEPTH:
            _Place().refuse(f"it contains itself, or is nested more than {MAX_DEPTH} deep")
        return _Place(self.name + step, self.depth + 1)

    def refuse(self, problem: object) -> NoReturn:
        raise HyperparameterError(f"{self.name}: {problem}") from None


def _build(config: object, place: _Place, classes: tuple[type[Configured], ...]) -> Configured:
    # OmegaConf denies having a key whose value is still missing, but raises when that is read.
    given = dict(config) if isinstance(config, Mapping) else {}
    if not isinstance(given.get(CLASS), str):
        example = f'{{"{CLASS}": "Adam", ...}}'
        place.refuse(f"expected a mapping like {example}, but got {reprlib.repr(config)}")
    try:
        kind = class_named(given.pop(CLASS), classes)
    except HyperparameterError as error:
        place.refuse(error)
    fields = _arguments(kind)
    for key in given:
        if key not in fields:
            betas = " and ".join(each for each in fields if each.startswith("beta"))
            cure = key == "betas" and betas and f"give it {betas}"
            place.refuse(
                f"{kind.__name__} has no {key!r}; {cure or did_you_mean(str(key), fields)}"
            )
    hints = {field.name: field.options for field in fields_of(kind)}
    arguments = {}
    for key, field in fields.items():
        if key in given:
            value, options = given[key], hints[field.name]
            if isinstance(value, str) and value.strip() and _holds_strings(options):
                value = [value]
            arguments[key] = _value(value, set(_kinds(options)), place.inside(f".{key}"), classes)
        elif field.default is attrs.NOTHING:
            place.refuse(f"{kind.__name__} needs {key!r}")
    try:
        return kind(**arguments)
    except HyperparameterError as error:
        place.refuse(error)


def _holds_strings(options: tuple[object, ...]) -> bool:
    """Tell whether a field takes several strings, as patterns do, and never one alone."""
    return tuple[str, ...] in options and str not in options


def _kinds(hints: Iterable[object], outer: tuple[object, ...] = ()) -> Iterator[type]:
    """Yield every class that some annotations mention, and those of their literals."""
    for hint in map(unaliased, hints):
        if hint in outer:  # An alias may mention itself.
            continue
        origin, args = typing.get_origin(hint), typing.get_args(hint)
        if isinstance(kind := origin or hint, type):
            yield kind
        yield from map(type, args) if origin is typing.Literal else _kinds(args, (*outer, hint))


def _value(
    value: Any, kinds: set[type], place: _Place, classes: tuple[type[Configured], ...]
) -> Any:
    if isinstance(value, Mapping):
        takes_groups = any(issubclass(kind, Iterable) for kind in kinds)
        if takes_groups and value and all(isinstance(item, Mapping) for item in value.values()):
            return {k: _build(v, place.inside(f"[{k!r}]"), classes) for k, v in value.items()}
        return _build(value, place, classes)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = [_value(v, kinds, place.inside(f"[{i}]"), classes) for i, v in enumerate(value)]
        return items if list in kinds and tuple not in kinds else tuple(items)
    if not isinstance(value, str) or str in kinds:
        return value
    for kind in kinds:
        if issubclass(kind, enum.Enum):
            if value not in kind.__members__:
                place.refuse(f"{value!r} is unknown; {did_you_mean(value, kind.__members__)}")
            return kind[value]
    if not kinds & {int, float, Schedule}:  # A number can stand for a constant schedule.
        return value
    try:
        number = float(value)  # YAML 1.1 reads 1e-3 as text, since it has no point.
    except ValueError:
        place.refuse(f"expected a number, such as 0.001 or 1e-3, but got the text {value!r}")
    return int(number) if float not in kinds and number.is_integer() else number
