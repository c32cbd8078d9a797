"""An optimizer and those inside it, split into what shapes a kernel and what a kernel is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt.backends.libraries import Array
from typedopt.backends.libraries.tracing import is_traced, known
from typedopt.core.hyper import Configured, Field, Interval, fields_of
from typedopt.core.schedule import Formulas, Schedule
from typedopt.core.state import STEP
from typedopt.errors import HyperparameterError, RuleError

if TYPE_CHECKING:
    from typedopt.core.optimizer import Optimizer

T = TypeVar("T")

WEIGHT = 0  # The first run-time value is the call's `weight`; the hyperparameters follow.
_WEIGHT_FIELD = Field("weight", "weight", (float,), Interval(0))


class Layer(Configured):
    """Marks an optimizer, for the modules that `Optimizer` itself is built on."""

    __slots__ = ("_engine",)


def _within(value: object) -> Iterator[Optimizer]:
    if isinstance(value, Layer):
        yield cast("Optimizer", value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _within(item)


def map_within(function: Callable[[Optimizer], object], value: object) -> object:
    """Apply a function to each optimizer that a field's value is, or holds in tuples."""
    if isinstance(value, Layer):
        return function(cast("Optimizer", value))
    if isinstance(value, tuple) and any(True for _ in _within(value)):
        return tuple(map_within(function, item) for item in value)
    return value


def inner_optimizers(optimizer: Layer) -> list[Optimizer]:
    """List the optimizers directly inside one."""
    values = [getattr(optimizer, field.name) for field in fields_of(type(optimizer))]
    return list(_within(tuple(values)))


def layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield an optimizer and all those inside it, outermost first."""
    yield optimizer
    for inner in inner_optimizers(optimizer):
        yield from layers(inner)


def path(optimizer: Optimizer, name: str) -> list[Optimizer]:
    """List the layers that a leaf passes through, outermost first. A frozen leaf has none."""
    visited = [optimizer]
    while (inner := visited[-1].route(name)) is not visited[-1]:
        if inner is None:
            return []
        visited.append(inner)
    return visited


class Setting(NamedTuple):
    """A run-time hyperparameter: a number, or a function of its layer's step."""

    layer: int
    field: Field
    value: Any


class Stack:
    """An optimizer's structure and its run-time values.

    Attributes:
        key: Equal for optimizers that can share a plan. It records which values are zero, since
            that decides whether SGD has a buffer and whether a sparse step can skip rows.
        settings: The run-time hyperparameters, by their index in `values`.
        values: The vector that kernels read. Schedules' entries are filled in by `now`.
        scheduled: The settings that are functions.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.settings: dict[int, Setting] = {}
        key: list[Hashable] = []
        for number, layer in enumerate(layers(optimizer)):
            key += (type(layer), type(layer).rule)  # A notebook may assign another rule.
            for field in fields_of(type(layer)):
                value = getattr(layer, field.name)
                if field.interval is not None and value is not None:
                    self.settings[len(self.settings) + 1] = Setting(number, field, value)
                    key.append(not callable(value) and value == 0)
                else:
                    key.append(_hashable(field, map_within(type, value)))
        self.key = tuple(key)
        self.scheduled = {i: each for i, each in self.settings.items() if callable(each.value)}
        numbers = [0 if callable(each.value) else each.value for each in self.settings.values()]
        self.values = np.array([1, *numbers], np.float64)

    def weighted(self, weight: float) -> NDArray[np.float64]:
        """Return `values` for a call with a weight."""
        values = self.values.copy()
        values[WEIGHT] = _WEIGHT_FIELD.number(weight)
        return values

    @functools.cached_property
    def formulas(self) -> Formulas:
        """The settings that are `Schedule`s, for a step that cannot read its clocks."""
        settings = self.scheduled.items()
        schedules = {i: each.value for i, each in settings if isinstance(each.value, Schedule)}
        return Formulas(schedules, len(self.values))

    def with_formulas(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Append the numbers of `formulas` to the run-time values."""
        return np.append(values, self.formulas.numbers)

    def now(
        self, values: NDArray[np.float64], clocks: Sequence[Array], used: Collection[int]
    ) -> NDArray[np.float64]:
        """Fill in the schedules that a step uses, given each layer's clock.

        If one returns a traced value, the result is a vector of objects.
        """
        values = values.copy()
        for index, (layer, field, schedule) in self.scheduled.items():
            if index in used:
                clock: Array = clocks[layer]
                if type(clock) is np.ndarray or not is_traced(clock := known(clock)):
                    step = int(clock[STEP])
                    value = schedule(step)
                else:
                    step = clock[STEP]
                    value = _at_traced_step(field, schedule, step)
                if type(value) is not float or value not in cast("Interval", field.interval):
                    if is_traced(value) and tuple(cast("Array", value).shape) == ():
                        values = cast("Any", values.astype(object))
                    else:
                        value = field.number(known(value), f" at step {step} of its schedule")
                values[index] = value
        return values

    def substituted(self, substitute: Callable[[int, Setting], object]) -> Optimizer:
        """Copy the optimizer with other run-time values, which are not validated."""
        indices = {(each.layer, each.field.name): i for i, each in self.settings.items()}
        numbers = iter(range(len(self.key)))

        def visit(layer: Optimizer) -> Optimizer:
            number, new = next(numbers), object.__new__(type(layer))
            for field in attrs.fields(type(layer)):
                index = indices.get((number, field.name))
                value = getattr(layer, field.name)
                if index is None:
                    object.__setattr__(new, field.name, map_within(visit, value))
                else:
                    object.__setattr__(new, field.name, substitute(index, self.settings[index]))
            return new

        return visit(self.optimizer)


def _at_traced_step(field: Field, schedule: Callable[[Array], Array], step: Array) -> Array:
    try:
        return schedule(step)
    except (TypeError, NotImplementedError) as error:  # How JAX and TensorFlow refuse a tracer.
        raise HyperparameterError(
            f"{field.label} is a function that fails on the traced step of a compiled update; "
            "use one of typedopt's schedules, or write it with the framework's own operations, "
            "without `if`, `min`, `max`, `math` or NumPy"
        ) from error


def _hashable(field: Field, value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        raise RuleError(
            f"{field.label} is compiled into the kernel, so it must be hashable, "
            f"but is a {type(value).__name__}; use a tuple"
        ) from None
    return type(value), value
