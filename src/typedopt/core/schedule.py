"""The base class of schedules."""

from __future__ import annotations

import abc
from typing import TypeVar, final

from typedopt.core.hyper import Configured
from typedopt.graph.tensor import Tensor

T = TypeVar("T", Tensor, float)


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
