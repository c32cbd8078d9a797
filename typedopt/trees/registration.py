"""Make `Record` classes known to JAX and to Flax's serialization, whenever those are imported.

Neither is imported for this, and a state may well be made or unpickled before they are.
"""

from __future__ import annotations

import importlib.abc
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import attrs


def _maker(kind: type) -> Callable[[object, Iterable[object]], object]:
    """Return what makes a record of its children. JAX calls it after every compiled step."""
    names, allocate, assign = list(attrs.fields_dict(kind)), object.__new__, object.__setattr__

    def made(_: object, children: Iterable[object]) -> object:
        new: object = allocate(kind)
        for name, child in zip(names, children):  # noqa: B905
            assign(new, name, child)
        return new

    return made


def _with_jax(tree_util: ModuleType, kind: type) -> None:
    names = list(attrs.fields_dict(kind))
    get = operator.attrgetter(*names)
    tree_util.register_pytree_with_keys(
        kind,
        lambda value: ([(tree_util.GetAttrKey(n), getattr(value, n)) for n in names], None),
        _maker(kind),
        lambda value: (get(value) if len(names) > 1 else (get(value),), None),
    )


def _with_flax(serialization: ModuleType, kind: type) -> None:
    def fields(value: object) -> dict[str, object]:
        return attrs.asdict(value, recurse=False)  # type: ignore[arg-type]

    def restored(like: object, stored: Mapping[str, object]) -> object:
        if unknown := stored.keys() - fields(like):  # Flax refuses only what is missing.
            raise ValueError(f"{kind.__name__} has no field {min(unknown)!r}, but one was stored")
        return _maker(kind)(None, serialization.from_state_dict(fields(like), stored).values())

    serialization.register_serialization_state(
        kind, lambda value: serialization.to_state_dict(fields(value)), restored
    )


_REGISTRARS: dict[str, Callable[[ModuleType, type], None]] = {
    "jax.tree_util": _with_jax,
    "flax.serialization": _with_flax,
}
_imported = {name: sys.modules[name] for name in _REGISTRARS if sys.modules.get(name)}
_classes: weakref.WeakSet[type] = weakref.WeakSet()


def register(kind: type) -> None:
    """Make an attrs class a pytree of its fields."""
    _classes.add(kind)
    for name, module in _imported.items():
        _REGISTRARS[name](module, kind)


class _Loader(importlib.abc.Loader):
    """Runs a module with its own loader, and then registers the classes with it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._own: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._own
        self._own.exec_module(module)
        if _imported.setdefault(self._spec.name, module) is module:
            for kind in list(_classes):
                _REGISTRARS[self._spec.name](module, kind)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _REGISTRARS and name not in _imported:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = _Loader(spec)
                    return spec
        return None


if _imported.keys() != _REGISTRARS.keys():
    sys.meta_path.insert(0, _Finder())
