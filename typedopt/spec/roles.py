"""What a leaf is to its model, and the record of that in a state."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar, Literal, NamedTuple, final

type Kind = Literal["hidden", "embedding", "head", "other"]
KINDS: tuple[Kind, ...] = ("hidden", "embedding", "head", "other")  # Stores keep the index.


@final
class Role(NamedTuple):
    """What a leaf does in its model, and how its axes make up matrices.

    Attributes:
        kind: The weight of a "hidden" layer, an "embedding", the "head" that gives the model's
            outputs, or some "other" thing, such as a bias.
        batch_axes: How many leading axes list separate matrices, as of stacked experts.
        output_axis: Where the outputs start among the other axes. It may count from the end.
        output_axes: How many axes the outputs take. All that are left are inputs.
    """

    kind: Kind = "other"
    batch_axes: int = 0
    output_axis: int = 0
    output_axes: int = 1


class Roles(tuple[()]):
    """The roles of a state's leaves, which stay as they were when it was made.

    They decide what a step computes, so they must be known under `jax.jit`, where no array is. To
    every library this is a named tuple with no fields, and the roles belong to its class.
    """

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()
    by_name: ClassVar[Mapping[str, Role]] = MappingProxyType({})

    def of(self, name: str) -> Role:
        """Return a leaf's role. One with fewer than two axes is of the kind "other"."""
        return self.by_name.get(name, Role())

    def __reduce__(self) -> tuple[object, ...]:
        return recorded, (dict(self.by_name),)

    def __repr__(self) -> str:
        return f"Roles({dict(self.by_name)})"


_CLASSES = weakref.WeakValueDictionary[frozenset[tuple[str, Role]], type[Roles]]()


def recorded(roles: Mapping[str, Role]) -> Roles:
    """Return a record. Equal ones are of one class, so a plan checks them at no cost."""
    members = {"__slots__": (), "by_name": MappingProxyType(dict(roles))}
    return _CLASSES.setdefault(frozenset(roles.items()), type("Roles", (Roles,), members))()
