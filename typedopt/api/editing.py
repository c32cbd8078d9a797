"""Reach into a stack: find a layer by its class, or change a hyperparameter wherever it is."""

from __future__ import annotations

import difflib
import typing
from collections.abc import Iterable, Mapping
from typing import TypeVar

import attrs

from typedopt.api.optimizer import Optimizer, inherit_plans
from typedopt.errors import HyperparameterError
from typedopt.spec.hyper import fields_of
from typedopt.spec.inventory import survey
from typedopt.spec.layers import Layer, holds_layers, inner_optimizers, layers
from typedopt.spec.patterns import BY_PATTERN
from typedopt.spec.rebuilding import rebuilt
from typedopt.spec.stack import Stack
from typedopt.spec.state import AnyState, split, state_layers
from typedopt.stubs.memo import per_class
from typedopt.tracer.template import template_of

O = TypeVar("O", bound=Optimizer)
T = TypeVar("T")


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return the end of an error message about an unknown name."""
    known = sorted(set(choices))
    folded = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name.lower(), folded, 1)
    nearest = "".join(f"did you mean {folded[each]!r}? " for each in matches)
    return f"{nearest}The choices are {', '.join(known) or 'none'}"


def find(stack: Optimizer | AnyState, kind: type[T]) -> T:
    """Return the one layer of an optimizer, or of a state, that is of a given class."""
    every = list(layers(stack) if isinstance(stack, Optimizer) else state_layers(stack))
    found = [layer for layer in every if isinstance(layer, typing.get_origin(kind) or kind)]
    if len(found) != 1:
        names = ", ".join(type(layer).__name__ for layer in every)
        raise LookupError(f"expected one {kind.__name__}, but the layers are {names}")
    return found[0]


def replace(
    optimizer: O, within: Optimizer | type[Optimizer] | None = None, /, **changes: object
) -> O:
    """Return an optimizer with other hyperparameters, for which existing states stay valid.

    Each name goes to the one layer that has it. Changing a number or a schedule compiles nothing.

    Args:
        optimizer: The stack.
        within: If several layers have a name, the class of the one to change, or that layer.
        **changes: The new values.
    """
    every = list(layers(optimizer))
    eligible = [
        (number, layer)
        for number, layer in enumerate(every)
        if within is None or within is layer or within is type(layer)
    ]
    if not eligible:
        raise HyperparameterError(f"{within!r} is not a layer of {optimizer!r}")
    edits: dict[int, dict[str, object]] = {}
    for name, value in changes.items():
        if holds_layers(value):
            raise HyperparameterError(
                f"replace cannot change the layers inside an optimizer, as {name!r} would; "
                "construct a new optimizer and call its init"
            )
        owners = [(number, layer) for number, layer in eligible if _has(layer, name)]
        if not owners:
            known = [
                each
                for _, layer in eligible
                for each in _arguments(type(layer))
                if _has(layer, each)
            ]
            raise HyperparameterError(f"no layer has {name!r}; {did_you_mean(name, known)}")
        if any(layer is not owners[0][1] for _, layer in owners):
            choices = ", ".join(
                f"{type(o).__name__}({name}={getattr(o, name)!r})" for _, o in owners
            )
            raise HyperparameterError(
                f"{name!r} is ambiguous: the choices are {choices}; pass the layer or its class, "
                f"as in replace(optimizer, layer, {name}=...)"
            )
        for number, _ in owners:  # Several groups may share one optimizer.
            edits.setdefault(number, {})[name] = value

    only_numbers = all(_are_numbers(every[number], own) for number, own in edits.items())

    def edit(number: int, layer: Layer) -> Layer:
        if number not in edits:
            return layer
        new = attrs.evolve(layer, **edits[number])
        if only_numbers:
            return new
        for field in attrs.fields(type(layer)):
            is_read_once = BY_PATTERN.keys() <= field.metadata.keys()
            if is_read_once and getattr(new, field.name) != getattr(layer, field.name):
                raise HyperparameterError(
                    f"the state of {type(layer).__name__} is made from {field.name!r}, so replace "
                    "cannot change it; construct a new optimizer, and call carry_over"
                )
        if not inner_optimizers(layer):
            _require_same_slots(layer, new)
        return new

    result = rebuilt(optimizer, Layer, edit)
    inherit_plans(result, optimizer, edits if only_numbers else None)
    return result


@per_class
def _arguments(kind: type) -> dict[str, bool]:
    """List a layer's arguments, and whether kernels take a float for each just as it is given."""
    pairs = zip(attrs.fields(kind), fields_of(kind), strict=True)
    derives = not all(a.init for a in attrs.fields(kind))  # Such a field may follow any argument.
    return {
        a.name: bool(f.interval) and float in f.options and not (a.converter or derives)
        for a, f in pairs
        if a.init
    }


def _has(layer: Layer, name: str) -> bool:
    """Tell whether a layer has a hyperparameter. The optimizers inside it are none."""
    return name in _arguments(type(layer)) and not holds_layers(getattr(layer, name))


def _are_numbers(layer: Layer, changes: Mapping[str, object]) -> bool:
    """Tell whether changes only put one run-time number for another, and neither is zero."""
    for name, new in changes.items():
        old = getattr(layer, name)
        if not (type(old) is float is type(new) and old and new and _arguments(type(layer))[name]):
            return False
    return True


def _require_same_slots(old: Layer, new: Layer) -> None:
    stack = Stack(new)
    if stack.key == Stack(old).key:
        return

    def slots(optimizer: Layer) -> set[str]:
        own, _ = split(template_of(optimizer, survey(0.0)).state)
        return {field for field, value in own.items() if value is not None}

    # A slot may outlive the hyperparameter that called for it becoming zero.
    tolerated = slots(stack.substituted(lambda _, setting: setting.value or 0.5))
    if changed := (slots(new) - slots(old)) | (slots(old) - tolerated):
        raise HyperparameterError(
            f"that would add or drop the slot {min(changed)!r} of {type(old).__name__}, which "
            "existing states cannot follow; construct a new optimizer and call its init"
        )
