"""Choosing leaves by patterns."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Final, get_args

import attrs

from typedopt.spec.hyper import Field, Patterns, fields_of, unaliased
from typedopt.spec.layers import Layer, layers

FEWER_THAN_TWO_AXES: Final = "<fewer than two axes>"
"""In a list of patterns, this stands for vectors and scalars, such as biases and gains."""
BY_PATTERN: Final = {"by_pattern": True}
"""The `metadata` of a field that holds pairs of a pattern and a value."""


def matches_any(name: str, shape: tuple[int, ...], patterns: Sequence[str]) -> bool:
    """Tell whether any of the patterns chooses a leaf."""
    return any(
        len(shape) < 2 if pattern == FEWER_THAN_TWO_AXES else re.search(pattern, name)
        for pattern in patterns
    )


def name_patterns(optimizer: Layer) -> Iterator[tuple[Layer, Field, str]]:
    """Yield each pattern in a stack's fields that goes by name, after its layer and its field."""
    for layer in layers(optimizer):
        for field in fields_of(type(layer)):
            if {*field.options} >= {*get_args(unaliased(Patterns))}:
                patterns = getattr(layer, field.name) or ()
                yield from ((layer, field, p) for p in patterns if p != FEWER_THAN_TWO_AXES)
            elif BY_PATTERN.keys() <= attrs.fields_dict(type(layer))[field.name].metadata.keys():
                pairs = getattr(layer, field.name)
                yield from ((layer, field, p) for p, _ in (pairs if type(pairs) is tuple else ()))


def warn_of_unmatched(optimizer: Layer, names: Sequence[str]) -> None:
    """Warn of each pattern of the user's that is found in no name."""
    for layer, field, pattern in name_patterns(optimizer):
        attribute = attrs.fields_dict(type(layer))[field.name]
        default = attribute.default if isinstance(attribute.default, tuple | list) else ()
        is_default = pattern in (*default, *attribute.metadata.get("built_in", ()))
        if not is_default and not any(re.search(pattern, name) for name in names):
            nearest = ", ".join(map(repr, difflib.get_close_matches(pattern, names, cutoff=0)))
            warnings.warn(
                f"{field.label}: {pattern!r} matches no parameter; the nearest names are {nearest}",
                stacklevel=3,
            )
