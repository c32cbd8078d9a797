"""The base class of schedules, and their tracing."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import TypeVar, cast, final

from typedopt.core.hyper import Configured, fields_of
from typedopt.graph import program
from typedopt.graph.tensor import Tensor

T = TypeVar("T", Tensor, float)
V = TypeVar("V")


class Schedule(Configured, abc.ABC):
    """A hyperparameter's value as a formula of the number of updates applied so far.

    Any function of the step can stand for a number. A subclass of this, an `attrs.frozen` class,
    can also be saved in a config, and computed on a device without waiting for the host.
    """

    __slots__ = ()

    @abc.abstractmethod
    def at(self, step: T) -> T:
        """Return the value at a step, with arithmetic and `typedopt.ops` alone.

        It may be traced, and then the step and the numeric fields are traced values.
        """

    @final
    def __call__(self, step: int) -> float:
        """Return the value after so many updates."""
        return float(self.at(float(step)))


class Formulas:
    """Schedules to be traced into a step, with their numbers as run-time values.

    Attributes:
        traced: Each schedule, with traced values in its numeric fields.
        numbers: What those stand for. They follow the `first` run-time values.
        key: Equal for schedules that differ only in those numbers.
    """

    def __init__(self, schedules: Mapping[int, Schedule], first: int) -> None:
        self.numbers: list[float] = []
        self.key: list[object] = list(schedules)
        self._first = first
        self.traced = {index: self._lifted(each) for index, each in schedules.items()}

    def _lifted(self, value: V) -> V:
        if isinstance(value, tuple):
            self.key.append(len(value))
            return cast("V", tuple(map(self._lifted, value)))
        if not isinstance(value, Schedule):
            self.key.append(value)
            return value
        self.key.append(type(value))
        new = object.__new__(type(value))
        for field in fields_of(type(value)):
            item = getattr(value, field.name)
            if field.interval is not None and isinstance(item, int | float):
                self.key.append(Tensor)
                self.numbers.append(item)
                item = Tensor(program.hyperparameter(self._first + len(self.numbers) - 1))
            else:
                item = self._lifted(item)
            object.__setattr__(new, field.name, item)
        return cast("V", new)
