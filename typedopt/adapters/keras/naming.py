"""The names by which a stack knows the variables, and the roles that it has found for them."""

from __future__ import annotations

import collections
import gc
import re
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

import typedopt as to
from typedopt.adapters.keras import tensors
from typedopt.adapters.keras.variables import Variables
from typedopt.checkpoint.roles import decoded, roles_to_config
from typedopt.spec.layers import Layer, layers
from typedopt.spec.patterns import name_patterns, warn_of_unmatched
from typedopt.spec.rebuilding import rebuilt, unchecked
from typedopt.spec.roles import Role
from typedopt.spec.stack import Stack
from typedopt.stubs.keras import Variable


def _unmatched(patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    return [each for each in patterns if not any(re.search(each, name) for name in names)]


def _groups(layer: object) -> list[str]:
    return [each for each, _ in layer.groups] if isinstance(layer, to.MultiOptimizer) else []


def layers_by_label(stack: to.Optimizer) -> dict[str, Layer]:
    """Name each layer, outermost first, in a way that other wrappers do not change."""
    seen, found = collections.Counter[str](), {}
    for layer in layers(stack):
        kind = type(layer).__name__
        found[f"{kind}.{seen[kind]}"] = layer
        seen[kind] += 1
    return found


def _frozen_paths() -> set[str]:
    """Look at all variables: Keras shows an optimizer only those to train, and not their model."""
    variables = [each for each in gc.get_objects() if issubclass(type(each), Variable)]
    return {each.path for each in variables if not getattr(each, "trainable", True)}


@attrs.define
class Naming:
    """The paths that variables had when an optimizer was built. Loading a model changes paths.

    Attributes:
        names: Those of the variables to train.
        shapes: Their shapes.
        frozen: Those of frozen variables that patterns name, which are thus not misspelt.
        roles: Those that each layer has recorded, by `layers_by_label` and then by name.
    """

    names: list[str]
    shapes: list[list[int]]
    frozen: list[str] = attrs.Factory(list)
    roles: dict[str, dict[str, list[int]]] = attrs.Factory(dict)

    @classmethod
    def of(cls, weights: Sequence[Variable]) -> Naming:
        """Return the paths that some variables have now."""
        return cls(list(map(tensors.path_of, weights)), [list(each.shape) for each in weights])

    @classmethod
    def restore(cls, config: Any) -> Naming | None:
        """Return what `describe` described, if anything."""
        return cls(**config) if config else None

    def describe(self) -> dict[str, object]:
        """Return plain values."""
        return attrs.asdict(self)

    def fits(self, weights: Sequence[Variable]) -> bool:
        """Tell whether these could be the same variables. A config may be for another model."""
        return self.shapes == Naming.of(weights).shapes

    def for_other_stack(self, old: to.Optimizer, new: to.Optimizer) -> Naming:
        """Return a copy with the roles of those layers in which only numbers change."""
        before, after = (
            {k: Stack(v).key for k, v in layers_by_label(s).items()} for s in (old, new)
        )
        roles = {
            label: own for label, own in self.roles.items() if before[label] == after.get(label)
        }
        return attrs.evolve(self, roles=roles)

    def variables(self, stack: to.Optimizer, weights: Sequence[Variable]) -> Variables:
        """Pair a stack with the variables. A group whose variables are all frozen is left out."""
        patterns = [each for layer in layers(stack) for each in _groups(layer)]
        patterns += [each for *_, each in name_patterns(stack)]
        if idle := _unmatched(patterns, [*self.names, *self.frozen]):
            paths = sorted(_frozen_paths())
            self.frozen = [*self.frozen, *(p for p in paths if _unmatched(idle, [p]) != idle)]

        def without_idle(_: int, layer: to.Optimizer) -> to.Optimizer:
            unused = _unmatched(_groups(layer), self.names)
            frozen = set(unused).difference(_unmatched(unused, self.frozen))
            if not frozen or not isinstance(layer, to.MultiOptimizer):
                return layer
            return unchecked(layer, groups=tuple(e for e in layer.groups if e[0] not in frozen))

        active = rebuilt(stack, to.Optimizer, without_idle)
        labels = list(layers_by_label(active))

        def recorded(layer: int) -> dict[str, Role]:
            return {name: decoded(v, name) for name, v in self.roles.get(labels[layer], {}).items()}

        variables = Variables(active, weights, self.names, recorded)
        found = roles_to_config(variables.template.state)
        self.roles = {labels[int(layer)]: own for layer, own in found.items()}
        warn_of_unmatched(stack, [*self.names, *self.frozen])
        return variables
