"""Trees of dicts, lists, tuples, named tuples, dataclasses, attrs classes and JAX's pytrees.

Anything else is a leaf. Leaves are listed with dict keys sorted, so a dict's order never
changes a result.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import operator
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import attrs

from typedopt.arrays import library_of, library_of_type
from typedopt.errors import TreeError
from typedopt.stubs.memo import per_class
from typedopt.trees import pytrees, registration
from typedopt.trees.pytrees import has_axes

T = TypeVar("T")
type Leaf = Any

MAX_DEPTH = 100  # Of the parameters.
DEEPEST = 2 * MAX_DEPTH  # A state has its layers above its slots.


class Opaque:
    """The base of attrs classes that are leaves, not containers."""

    __slots__ = ()


class Record:
    """The base of attrs classes whose children are their fields, here and as JAX's pytrees."""

    __slots__ = ()

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        registration.register(cls)


class Branch(NamedTuple):
    """A container's type, its keys or fields, and its children. None stands for a leaf."""

    kind: type
    keys: tuple[Hashable, ...]
    children: tuple[Branch | None, ...]


class Flat(NamedTuple):
    """A tree, taken apart. A leaf's name is its path, joined by "/"."""

    structure: Branch | None
    names: list[str]
    leaves: list[Leaf]


@per_class
def _static(kind: type) -> tuple[str, ...]:
    """Return the fields that are marked, in JAX's or Flax's way, as no part of the tree."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    marks = {field.name: field.metadata.get for field in fields}
    return tuple(n for n, mark in marks.items() if mark("static") or not mark("pytree_node", True))


@per_class
def _fields(kind: type) -> tuple[str, ...] | None:
    if issubclass(kind, Opaque):
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(f.name for f in dataclasses.fields(kind) if f.name not in _static(kind))
    if attrs.has(kind):
        return tuple(field.name for field in attrs.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


@per_class
def is_leaf(kind: type) -> bool:
    """Tell whether a class is one that no registration can make a container."""
    return kind is type(None) or issubclass(kind, Opaque) or bool(library_of_type(kind))


def keys_of(value: Any) -> tuple[Hashable, ...] | None:
    """Return a container's keys, and None for a leaf."""
    kind = type(value)
    if kind is dict and set(map(type, value)) <= {str}:
        return tuple(sorted(value))  # The commonest case.
    if is_leaf(kind):
        return None
    fields = _fields(kind)
    if not isinstance(value, dict | list | tuple | Record):
        return fields if (keys := pytrees.keys_of(value, fields)) is None else keys
    if fields is not None:
        return fields
    if isinstance(value, dict):
        return tuple(sorted(value, key=lambda key: (str(key), type(key).__name__)))
    return tuple(range(len(cast("list[Leaf]", value))))


@per_class
def is_record(kind: type) -> bool:
    """Tell whether a container's children are not its items."""
    return not issubclass(kind, tuple) and (
        _fields(kind) is not None or not issubclass(kind, dict | list)
    )


def getter(kind: type, keys: tuple[Hashable, ...]) -> Callable[[Any], Sequence[Leaf]]:
    """Return a function from a container with these keys to its children."""
    if isinstance(keys, pytrees.Keys):
        return keys.children
    if not keys or (issubclass(kind, list | tuple) and not is_record(kind)):
        return tuple if keys else lambda _: ()
    fetch = (operator.attrgetter if is_record(kind) else operator.itemgetter)(*cast("Any", keys))
    return fetch if len(keys) > 1 else lambda value: (fetch(value),)


def rebuild(old: Any, keys: tuple[Hashable, ...], children: Iterable[Leaf]) -> Any:
    """Make a container like `old` with other children, if possible without its `__init__`."""
    kind = type(old)
    if kind is dict:
        return old | dict(zip(keys, children, strict=True))
    if is_record(kind):
        static = _static(kind)
        if isinstance(keys, pytrees.Keys):
            if not keys.as_attributes:
                return pytrees.rebuild(old, children)
            static = _slots(kind)
        new = object.__new__(kind)
        if hasattr(old, "__dict__"):
            vars(new).update(_attributes(old))
        for name in static:
            if hasattr(old, name):
                object.__setattr__(new, name, getattr(old, name))
        for key, child in zip(keys, children, strict=True):
            object.__setattr__(new, str(key), child)
        return new
    if isinstance(old, tuple):
        return tuple.__new__(kind, children)
    new = copy.copy(old)
    for key, child in zip(keys, children, strict=True):
        new[key] = child
    return new


@per_class
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor))


def _attributes(record: object) -> dict[str, object]:
    """Return a record's attributes, but for cached properties, which would go stale."""
    kind = type(record)
    return {
        name: value
        for name, value in vars(record).items()
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def label(role: str, name: str) -> str:
    """Name a place in a tree, for an error message."""
    return f"{role} {name!r}" if name else f"the {role}"


def child_name(name: str, key: Hashable) -> str:
    """Return the name of what a container holds under a key."""
    return name if key is pytrees.BOXED else f"{name}/{key}" if name else str(key)


def children_of(value: object, keys: tuple[Hashable, ...], subject: str) -> Sequence[Leaf]:
    """Return a container's children. `subject` is what an error calls it."""
    try:
        return getter(type(value), keys)(value)
    except AttributeError as error:
        raise TreeError(f"{subject} has a field that was never set: {error}") from None


def flatten(tree: object, role: str = "parameter", root: str = "", depth: int = DEEPEST) -> Flat:
    """Take a tree apart. `role` is what errors call its leaves, and `root` is its own name."""
    flat = Flat(None, [], [])
    return flat._replace(structure=_flatten(tree, root, (), role, depth, flat))


# No walk is a closure that calls itself: that is a cycle, and would keep the leaves alive.
def _flatten(
    value: object, name: str, above: tuple[int, ...], role: str, depth: int, flat: Flat
) -> Branch | None:
    if is_leaf(type(value)) or (keys := keys_of(value)) is None:
        flat.names.append(name)
        flat.leaves.append(value)
        return None
    subject = label(role, name)
    if id(value) in above:
        raise TreeError(f"{subject} contains itself; a tree cannot have a cycle")
    if len(above) >= depth:
        raise TreeError(f"{subject} is nested more than {depth} deep; flatten the tree")
    refuse_undeclared_arrays(value, keys, subject)
    above += (id(value),)
    children = [
        _flatten(child, child_name(name, key), above, role, depth, flat)
        for key, child in zip(keys, children_of(value, keys, subject), strict=True)
    ]
    return Branch(type(value), keys, tuple(children))


def hides_arrays(leaf: object) -> bool:
    """Tell whether a leaf is a layer, or a container that is no tree, with arrays inside."""
    if library_of(leaf) or isinstance(leaf, str | bytes | type):
        return False
    if callable(parameters := getattr(leaf, "parameters", None)):  # A torch module.
        return any(map(has_axes, parameters()))
    items = leaf.values() if isinstance(leaf, Mapping) else leaf if isinstance(leaf, deque) else ()
    return any(map(has_axes, [*items, *getattr(leaf, "__dict__", {}).values()]))


def defaults(container: Any) -> dict[str, object]:
    """Return the floating-point defaults of a container's children, if they could be no gradient.

    Zero is a likely gradient among numbers, though not beside arrays.
    """
    if not (found := _defaults(type(container))):
        return found
    keys = keys_of(container) or ()
    beside_arrays = any(has_axes(getattr(container, str(key), None)) for key in keys)
    return {n: each for n, each in found.items() if n in keys and (each or beside_arrays)}


@per_class
def _defaults(kind: type) -> dict[str, object]:
    given = dict(getattr(kind, "_field_defaults", {}))
    if dataclasses.is_dataclass(kind):
        given = {field.name: field.default for field in dataclasses.fields(kind)}
    elif attrs.has(kind):
        given = {field.name: field.default for field in attrs.fields(kind)}
    return {name: each for name, each in given.items() if isinstance(each, float | complex)}


def refuse_undeclared_arrays(record: object, keys: tuple[Hashable, ...], subject: str) -> None:
    """Raise if a value has an array in an attribute that is none of its keys."""
    if type(keys) is not tuple or not is_record(type(record)) or not hasattr(record, "__dict__"):
        return
    for name, value in _attributes(record).items():
        if name not in keys and has_axes(value):
            raise TreeError(
                f"{subject} holds an array in {name!r}, which is no field, so it would go stale; "
                f"declare it as a field of {type(record).__name__}, or make it a property"
            )


def leaves_like(
    structure: Branch | None,
    tree: object,
    role: str,
    cure: str,
    root: str = "",
    *,
    optional: bool = False,
) -> list[Leaf]:
    """List what a tree has where `structure` has its leaves.

    Args:
        structure: What the tree must be like. One kind of dict may stand for another.
        tree: The tree.
        role: What error messages call its leaves.
        cure: What they advise.
        root: The tree's own name, if it is a branch of another.
        optional: Whether None may stand for a whole branch of Nones.
    """
    leaves: list[Leaf] = []
    pending: list[tuple[Branch | None, object, str]] = [(structure, tree, root)]
    while pending:
        branch, value, name = pending.pop()
        if branch is None:
            leaves.append(value)
            continue
        if value is None and optional:
            children: Sequence[Leaf] = [None] * len(branch.keys)
        elif problem := mismatch(branch.kind, branch.keys, value):
            raise TreeError(f"{label(role, name)} {problem}; {cure}")
        else:
            children = children_of(value, branch.keys, label(role, name))
        names = [child_name(name, key) for key in branch.keys]
        pending += reversed([*zip(branch.children, children, names, strict=True)])
    return leaves


def mismatch(kind: type, keys: tuple[Hashable, ...], value: Any) -> str | None:
    """Say how a value differs from a container of this class with these keys, if it does."""
    if issubclass(kind, dict) and isinstance(value, dict) and not is_record(kind):
        return _other_keys(keys, value)
    if type(value) is not kind:
        found = "None" if value is None else f"of type {type(value).__name__}"
        return f"is {found} where {kind.__name__} was expected"
    if isinstance(keys, pytrees.Keys):
        own = cast("pytrees.Keys", keys_of(value))
        if own.signature != keys.signature:
            return _other_keys(keys, own) or "has other static data"
    elif isinstance(value, list | tuple) and len(value) != len(keys):
        return f"has {len(value)} items where {len(keys)} were expected"
    return None


def _other_keys(keys: tuple[Hashable, ...], found: Collection[Hashable]) -> str:
    expected = set(keys)
    problems = [f"lacks the key {key!r}" for key in keys if key not in found]
    problems += [f"has the unknown key {key!r}" for key in found if key not in expected]
    return " and ".join(problems[:2] + problems[2:][-2:])


def unflatten(like: T, structure: Branch | None, leaves: Iterable[Leaf]) -> T:
    """Make a tree like another, of the given structure, from new leaves."""
    return cast("T", _unflatten(like, structure, iter(leaves)))


def _unflatten(old: object, branch: Branch | None, leaves: Iterator[Leaf]) -> Any:
    if branch is None:
        return next(leaves)
    pairs = zip(getter(branch.kind, branch.keys)(old), branch.children, strict=True)
    new = [_unflatten(child, below, leaves) if below else next(leaves) for child, below in pairs]
    return rebuild(old, branch.keys, new)


def containers(
    tree: object, structure: Branch | None, name: str = ""
) -> Iterator[tuple[str, object]]:
    """Yield the containers of a tree that fits a structure, after their names. It skips None."""
    if structure is not None and tree is not None:
        yield name, tree
        children = getter(type(tree), structure.keys)(tree)
        for key, child, below in zip(structure.keys, children, structure.children, strict=True):
            if below is not None:
                yield from containers(child, below, child_name(name, key))
