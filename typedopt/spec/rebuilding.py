"""The one walk that copies a stack, or a schedule, with changes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import attrs

from typedopt.errors import RuleError
from typedopt.spec.hyper import Configured

T = TypeVar("T")
C = TypeVar("C", bound=Configured)


def unchecked(old: C, **changes: object) -> C:
    """Copy a layer or a schedule with other fields, which are not validated."""
    new = object.__new__(type(old))
    for field in attrs.fields(type(old)):
        object.__setattr__(new, field.name, changes.get(field.name, getattr(old, field.name)))
    return new


def with_values(optimizer: C, **values: object) -> C:
    """In a rule: another optimizer with traced values for some fields, to borrow its `rule`."""
    if unknown := values.keys() - attrs.fields_dict(type(optimizer)).keys():
        raise RuleError(f"{type(optimizer).__name__} has no field {min(unknown)!r}")
    return unchecked(optimizer, **values)


def rebuilt(root: T, kind: Callable[..., C], edit: Callable[[int, C], object]) -> T:
    """Replace each instance of a class within a value, innermost first, by what `edit` returns.

    `edit` is given the instance's number, counted outermost first, and the instance. Whatever has
    no change within it stays the same object.
    """
    new: T = _visit(root, kind, edit, itertools.count())
    return new


def _visit(
    value: Any, kind: Any, edit: Callable[[int, Any], object], numbers: Iterator[int]
) -> Any:
    if type(value) is tuple:
        items = tuple([_visit(item, kind, edit, numbers) for item in value])
        return value if all(map(operator.is_, items, value)) else items
    if not isinstance(value, kind):
        return value
    number, changes = next(numbers), {}
    for field in attrs.fields(type(value)):
        old = getattr(value, field.name)
        if type(old) is not float and (new := _visit(old, kind, edit, numbers)) is not old:
            changes[field.name] = new
    return edit(number, unchecked(value, **changes) if changes else value)


def outline(value: T, kind: Callable[..., C]) -> T:
    """Return a field's value with the classes of its outermost instances of `kind` for them."""
    return rebuilt(value, kind, lambda _, each: type(each))
