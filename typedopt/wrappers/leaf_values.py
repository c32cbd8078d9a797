"""Numbers and arrays that a wrapper is given for some leaves, in a form that configs keep."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from typedopt import rules
from typedopt.rules import P, Step, Tensor

type Given = ArrayLike | Mapping[str, ArrayLike]
"""A number or an array for every leaf, or a mapping from patterns to those."""
type LeafValues = tuple[tuple[str, object], ...]
"""Patterns, each with a number or with nested tuples of them. None stands for the default."""


def leaf_values(label: str, given: object, default: float) -> LeafValues:
    """Return what a user gave, or what this function returned before, as `LeafValues`."""
    if type(given) is tuple and all(
        type(x) is tuple and x[:1] and type(x[0]) is str for x in given
    ):
        given = dict(given)
    mapping = given if isinstance(given, Mapping) else {"": given}
    pairs = []
    for pattern, value in zip(rules.patterns(label, list(mapping)), mapping.values(), strict=True):
        try:
            items = np.array(value.tolist() if hasattr(value, "tolist") else value, object)
            array = np.where(np.equal(items, np.array(None)), default, items).astype(float)
        except (TypeError, ValueError):
            array = np.array(np.nan)
        if not (np.isfinite(array) | (array == default)).all():
            raise rules.HyperparameterError(
                f"{label} must hold real numbers, finite or {default}, but has {value!r}"
            )
        pairs.append((pattern, _tuples(np.where(np.isinf(array), np.array(None), array).tolist())))
    return tuple(pairs)


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _of(values: LeafValues, name: str) -> object:
    """Return what a leaf is given: under its very name, or else by the first pattern found."""
    found = {pattern: value for pattern, value in values if re.search(pattern, name)}
    return found.get(name, next(iter(found.values()), None))


def array_of(values: LeafValues, name: str, default: float) -> NDArray[np.float64]:
    """Return a leaf's values."""
    array = np.array(_of(values, name), float)
    return np.where(np.isnan(array), default, array)


def slots_for(values: LeafValues, params: P, default: float) -> P:
    """In an `init`: a slot for each leaf that is given an array."""
    chosen = rules.select(params, lambda name: type(_of(values, name)) is tuple)
    return rules.values_like(chosen, lambda name: array_of(values, name, default))


def traced(values: LeafValues, slot: Tensor | None, default: Tensor, step: Step) -> Tensor:
    """In a rule: the leaf's array, or its number, or else the default."""
    if slot is not None:
        return slot
    number = step.by_name(lambda name: _of(values, name))
    return step.values(number)[0] if isinstance(number, float) else default
