"""An optimizer and those inside it, split into what shapes a kernel and what a kernel is given."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt import ops
from typedopt.arrays import Array
from typedopt.arrays.symbolic import is_symbolic, known
from typedopt.errors import HyperparameterError, RuleError
from typedopt.spec.hyper import Field, Interval, fields_of
from typedopt.spec.inputs import WithTrees, check, declared
from typedopt.spec.layers import Layer, layers
from typedopt.spec.rebuilding import outline, rebuilt, unchecked
from typedopt.spec.schedule import Formulas, Schedule, T
from typedopt.spec.state import STEP
from typedopt.spec.traced import Traced, value_of

L = TypeVar("L", bound=Layer)
L_co = TypeVar("L_co", bound=Layer, covariant=True)

type Numbers = dict[str, Any]

WEIGHT = 0  # The first run-time value is the call's `weight`; the hyperparameters follow.
_WEIGHT_FIELD = Field("weight", "weight", (float,), Interval(0))


class Setting(NamedTuple):
    """A run-time hyperparameter: a number, or a function of its layer's step."""

    layer: int
    field: Field
    value: Any


@attrs.frozen
class _Within(Schedule):
    """A schedule that is NaN where it leaves its field's range, since a device cannot raise."""

    schedule: Schedule
    interval: Interval

    def at(self, step: T) -> T:
        value, low, high = self.schedule.at(step), self.interval.low, self.interval.high
        value = ops.where(value < low, math.nan, value) if math.isfinite(low) else value
        return ops.where(value > high, math.nan, value) if math.isfinite(high) else value


class Stack(Generic[L_co]):
    """An optimizer's structure and its run-time values.

    Attributes:
        key: Equal for optimizers that can share a plan. It records which values are zero, since
            that decides whether SGD has a buffer and whether a sparse step can skip rows.
        transient: Whether the key holds a closure or a callable object, which no cache may keep.
        settings: The run-time hyperparameters, by their index in `values`.
        values: The vector that kernels read. Schedules' entries are filled in by `now`.
        scheduled: The settings that are functions.
        arrays: Arrays of one element on a GPU, by the entries of `values` that they stand for.
        inputs: What layers take from a call, by name.
        input_entries: For each number among them, where `values` has whether the call gave it.
            Its value follows.
        trees: The names of the others.
    """

    def __init__(self, optimizer: L_co) -> None:
        self.optimizer = optimizer
        self.settings: dict[int, Setting] = {}
        self.transient = False
        key: list[Hashable] = []
        for number, layer in enumerate(layers(optimizer)):
            kind: Any = type(layer)
            key += (kind, kind.rule)  # A notebook may assign another rule.
            for field in fields_of(type(layer)):
                value = getattr(layer, field.name)
                if field.interval is not None and value is not None:
                    self.settings[len(self.settings) + 1] = Setting(number, field, value)
                    key.append(not callable(value) and value == 0)
                else:
                    key.append(_hashable(field, outline(value, Layer)))
                    self.transient = self.transient or _is_transient(value)
        self.key = tuple(key)
        self.arrays: Mapping[int, Array] = {}
        self.scheduled = {i: each for i, each in self.settings.items() if callable(each.value)}
        numbers = [0 if callable(each.value) else each.value for each in self.settings.values()]
        self.inputs = declared(layers(optimizer))
        self.trees = tuple(name for name, each in self.inputs.items() if each.tree)
        scalars = [name for name in self.inputs if name not in self.trees]
        self.input_entries = {name: 1 + len(numbers) + 2 * n for n, name in enumerate(scalars)}
        self.values = np.array([1, *numbers, *[0, 0] * len(scalars)], np.float64)

    def with_numbers(self, optimizer: L, numbers: Mapping[int, Numbers]) -> Stack[L]:
        """Return the stack of an optimizer that differs only in numbers, none of them zero.

        Args:
            optimizer: That optimizer.
            numbers: Its own, by the layer's number and the field's name.
        """
        new: Stack[L] = object.__new__(Stack)
        vars(new).update(vars(self))
        new.optimizer, new.settings, new.values = optimizer, {**self.settings}, self.values.copy()
        for index, (layer, field, _) in self.settings.items():
            if layer in numbers and field.name in numbers[layer]:
                new.values[index] = value = numbers[layer][field.name]
                new.settings[index] = Setting(layer, field, value)
        return new

    def bundled(
        self, grads: object, weight: float | None, inputs: Mapping[str, object]
    ) -> tuple[object, Numbers]:
        """Sort what a call gave into the trees that go with the gradient, and the numbers."""
        check(self.inputs, inputs)
        trees = tuple(map(inputs.get, self.trees))
        given = any(each is not None for each in trees)
        return WithTrees(grads, trees) if given else grads, {**inputs, "weight": weight}

    def weighted(self, weight: float | Numbers) -> NDArray[np.float64]:
        """Return `values` for a call with a weight, or with the numbers from `bundled`."""
        if type(weight) is dict:
            values = self.weighted(1.0 if weight["weight"] is None else weight["weight"])
            for name, entry in self.input_entries.items():
                if weight.get(name) is not None:
                    values[entry] = 1
                    values = _with(values, entry + 1, self.inputs[name].field.given(weight[name]))
            return values
        return _with(self.values.copy(), WEIGHT, _WEIGHT_FIELD.given(weight))

    @functools.cached_property
    def formulas(self) -> Formulas:
        """The settings that are `Schedule`s, for a step that cannot read its clocks."""
        settings = self.scheduled.items()
        schedules = {i: each.value for i, each in settings if isinstance(each.value, Schedule)}
        formulas = Formulas(schedules, len(self.values))
        for index, each in formulas.traced.items():
            interval = cast("Interval", self.settings[index].field.interval)
            formulas.traced[index] = _Within(each, interval)
        return formulas

    def traced(self) -> list[Array]:
        """List the traced values among the settings and the numbers of their schedules."""
        numbers = [*(each.value for each in self.scheduled.values()), *self.formulas.numbers]
        return [each.value for each in numbers if isinstance(each, Traced)]

    def with_formulas(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Append the numbers of `formulas` to the run-time values."""
        numbers = self.formulas.numbers
        if Traced not in map(type, numbers):
            return np.append(values, cast("list[float]", numbers))
        return np.fromiter([*values.tolist(), *map(value_of, numbers)], object)

    def with_arrays(self, values: NDArray[np.float64], *, unread: bool) -> NDArray[Any]:
        """Put in the values of `arrays`, or else those themselves, in a vector of objects."""
        merged = values.astype(object if unread else np.float64)
        for entry, array in self.arrays.items():
            merged[entry] = array if unread else float(array)
        return merged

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
                if type(clock) is np.ndarray or not is_symbolic(clock := known(clock)):
                    step = int(clock[STEP])
                    value = schedule(step)
                else:
                    step = clock[STEP]
                    value = _at_traced_step(field, schedule, step)
                if type(value) is float and value in cast("Interval", field.interval):
                    values[index] = value
                else:
                    when = f" at step {step} of its schedule" if type(step) is int else ""
                    values = _with(values, index, field.given(known(value), when))
        return values

    def substituted(self, substitute: Callable[[int, Setting], object]) -> L_co:
        """Copy the optimizer with other run-time values, which are not validated."""
        changes: dict[int, dict[str, object]] = {}
        for index, each in self.settings.items():
            changes.setdefault(each.layer, {})[each.field.name] = substitute(index, each)
        return rebuilt(self.optimizer, Layer, lambda n, old: unchecked(old, **changes.get(n, {})))


def _with(values: NDArray[Any], index: int, value: float | Traced) -> NDArray[Any]:
    """Write a run-time value. A traced one makes a vector of objects of them."""
    values = values.astype(object) if isinstance(value, Traced) else values
    values[index] = value_of(value)
    return values


def _at_traced_step(field: Field, schedule: Callable[[Array], Array], step: Array) -> Array:
    try:
        return schedule(step)
    except (TypeError, NotImplementedError) as error:  # How JAX and TensorFlow refuse a tracer.
        raise HyperparameterError(
            f"{field.label} is a function that fails on the traced step of a compiled update; "
            "use one of typedopt's schedules, or write it with the framework's own operations, "
            "without `if`, `min`, `max`, `math` or NumPy"
        ) from error


def _is_transient(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_is_transient, value))
    # What is defined at the top of a module lives as long as the process anyway.
    nested = "<" in getattr(value, "__qualname__", "<")
    return isinstance(value, types.MethodType) or (callable(value) and nested)


def _hashable(field: Field, value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        raise RuleError(
            f"{field.label} is compiled into the kernel, so it must be hashable, "
            f"but is a {type(value).__name__}; use a tuple"
        ) from None
    return type(value), value
