"""A quicker call for one who owns a state and its tree of parameters, and steps them in place.

The trees are taken apart once, and not in every call. What a step does not touch is not checked.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from typedopt import trees
from typedopt.arrays import Array
from typedopt.spec.grad import Grad


class Form(NamedTuple):
    """The structures of a state and its parameters, and which of the former's leaves are arrays."""

    state: trees.Branch | None
    params: trees.Branch | None
    filled: tuple[bool, ...]


def form_of(state: trees.Flat, params: trees.Flat) -> Form:
    """Return the form of a state, or of its template."""
    return Form(state.structure, params.structure, tuple(each is not None for each in state.leaves))


class Listing(NamedTuple):
    """The arrays of a state and of its parameters. Nobody may put others in those trees."""

    form: Form
    slots: tuple[Array, ...]
    params: tuple[Array, ...]


class Listed:
    """Stands for a call's gradient, given that of each of a listing's parameters, or None.

    Attributes:
        present: The positions of those that are not None.
    """

    __slots__ = ("grads", "listing", "present")

    def __init__(self, listing: Listing, grads: Sequence[Array]) -> None:
        self.listing, self.grads = listing, grads
        given = map(operator.is_not, grads, itertools.repeat(None))
        self.present = [*itertools.compress(itertools.count(), given)]


def as_tree(grads: object, params: object) -> object:
    """Return a call's gradient as an ordinary call would give it."""
    if not isinstance(grads, Listed):
        return grads
    return Grad(trees.unflatten(params, grads.listing.form.params, grads.grads))
