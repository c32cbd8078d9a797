"""Hyperparameter types. A field's annotation is also its validation."""

from __future__ import annotations

import functools
import math
import numbers
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, SupportsFloat, cast, final

import attrs

from typedopt.arrays import Array, library_of
from typedopt.arrays.symbolic import Symbolic, is_symbolic
from typedopt.errors import HyperparameterError, RuleError
from typedopt.spec.traced import Traced
from typedopt.stubs.memo import per_class


@attrs.frozen
class Interval:
    """The values that a field allows: `Annotated[Hyper, Interval(0, 2)]`."""

    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False
    finite: bool = True

    def __contains__(self, value: float) -> bool:
        if not self.finite and (self.low, self.high) == (-math.inf, math.inf):
            return True  # NaN too, as a loss may be.
        above = value > self.low if self.open_low else value >= self.low
        below = value < self.high if self.open_high else value <= self.high
        return above and below and (math.isfinite(value) or not self.finite)

    def __str__(self) -> str:
        if math.isfinite(self.high):
            left, right = "(" if self.open_low else "[", ")" if self.open_high else "]"
            return f"in {left}{self.low:g}, {self.high:g}{right}"
        if math.isfinite(self.low):
            bound = f"{'above' if self.open_low else 'at least'} {self.low:g}"
            return f"finite and {bound}" if self.finite else bound
        return "finite"


# A schedule may return a framework's scalar. Those of Optax are typed to return any number.
type _Schedulable = float | Callable[[int], SupportsFloat | complex]

type Hyper = Annotated[_Schedulable, Interval()]
"""A finite number, or a function from the number of updates applied so far to one."""
type NonNegative = Annotated[_Schedulable, Interval(0)]
"""A `Hyper` that is at least 0."""
type Positive = Annotated[_Schedulable, Interval(0, open_low=True)]
"""A `Hyper` above 0."""
type Decay = Annotated[_Schedulable, Interval(0, 1, open_high=True)]
"""A `Hyper` in [0, 1), such as the beta of a moving average."""
type Fraction = Annotated[_Schedulable, Interval(0, 1)]
"""A `Hyper` in [0, 1]."""
type Count = Annotated[int, Interval(0)]
"""An integer that is at least 0."""
type Period = Annotated[int, Interval(1)]
"""An integer that is at least 1."""
type Patterns = tuple[str, ...] | list[str]
"""Regular expressions, each searched for in a leaf's name."""


@attrs.frozen(slots=False)
class Field:
    """What a field's annotation allows.

    Attributes:
        name: The attribute's name.
        label: Its name in error messages.
        options: The alternatives of its annotation, such as `float` and `None`.
        interval: The allowed values, if it is a number that kernels take at run time.
    """

    name: str
    label: str
    options: tuple[object, ...]
    interval: Interval | None

    @functools.cached_property
    def origins(self) -> list[object]:
        """The generic class of each option, such as `Callable` or `Literal`, or None."""
        return list(map(typing.get_origin, self.options))

    @functools.cached_property
    def takes_patterns(self) -> bool:
        """Whether its annotation is `Patterns`."""
        return set(self.options) == set(typing.get_args(unaliased(Patterns)))

    def number(self, value: object, when: str = "") -> float:
        """Return a value as a Python number, if it is one that the field allows."""
        assert self.interval is not None
        whole = float not in self.options
        if getattr(value, "shape", None) == () and hasattr(value, "item"):
            if is_symbolic(value):
                raise HyperparameterError(f"{self.label} must be a number, but is traced{when}")
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise HyperparameterError(f"{self.label} must be a number, but is {value!r}{when}")
        if float(value) not in self.interval or (whole and float(value) % 1):
            demand = f"an integer, {self.interval}" if whole else self.interval
            raise HyperparameterError(f"{self.label} must be {demand}, but is {value!r}{when}")
        return int(float(value)) if whole else float(value)

    def given(self, value: object, when: str = "") -> float | Traced:
        """Do as `number`, but also take a traced scalar. If that is out of range, it is NaN."""
        if isinstance(value, Traced):
            return value
        if not is_symbolic(value):
            return self.number(value, when)
        library, array = cast("Symbolic", library_of(value)), cast("Array", value)
        layout, interval = library.describe(array), cast("Interval", self.interval)
        if layout.shape or layout.dtype.startswith(("bool", "complex")):
            raise HyperparameterError(f"{self.label} must be a number, but is {value!r}{when}")
        array = library.cast(array, "float64", array)
        inside = array > interval.low if interval.open_low else array >= interval.low
        strict = interval.open_high or (interval.finite and interval.high == math.inf)
        high = float(interval.high)  # JAX takes no Python integer above 2**31.
        inside &= array < high if strict else array <= high
        nan = library.cast(math.nan, "float64", array)
        return Traced(library.apply("where", inside, array, nan))

    def clean(self, value: object) -> object:
        """Return the value to keep for an argument, or raise if it is not allowed."""
        if type(value) is float and float in self.options and value in (self.interval or ()):
            return value  # The commonest case, kept quick for `replace` in a loop.
        if value is None and type(None) in self.options:
            return None
        if self.interval is not None:
            is_schedule = callable(value) and not isinstance(value, type)
            return value if is_schedule and Callable in self.origins else self.given(value)
        if self.takes_patterns:
            return patterns(self.label, value)
        kind = getattr(self.options[0], "__bound__", self.options[0])
        if isinstance(kind, type) and issubclass(kind, Configured) and not isinstance(value, kind):
            raise HyperparameterError(
                f"{self.label} must be an instance of {kind.__name__}, but is {value!r}"
            )
        if self.options == (bool,) and not isinstance(value, bool):
            raise HyperparameterError(f"{self.label} must be True or False, but is {value!r}")
        if self.origins == [Literal] and value not in (choices := typing.get_args(self.options[0])):
            raise HyperparameterError(f"{self.label} must be one of {choices}, but is {value!r}")
        return value


def patterns(label: str, value: object) -> tuple[str, ...]:
    """Return a sequence of regular expressions as a tuple, if that is what it is."""
    if type(value) is tuple and not value:
        return ()
    if (
        isinstance(value, str)
        or not isinstance(value, Sequence)
        or not all(isinstance(each, str) for each in value)
    ):
        raise HyperparameterError(
            f"{label} must be a list of patterns, such as ['bias'], but is {value!r}"
        )
    for each in value:
        try:
            re.compile(each)
        except re.error as error:
            raise HyperparameterError(
                f"{label}: {each!r} is not a regular expression ({error})"
            ) from None
    return tuple(value)


def unaliased(hint: object) -> object:
    """Return what an annotation stands for, if a `type` statement named it."""
    alias = typing.get_origin(hint) or hint
    if not isinstance(alias, typing.TypeAliasType):
        return hint
    value = alias.__value__
    if (given := typing.get_args(hint)) and (free := getattr(value, "__parameters__", ())):
        value = value[tuple(given[alias.__type_params__.index(each)] for each in free)]
    return unaliased(value)


def _options(hint: object) -> tuple[tuple[object, ...], Interval | None]:
    hint = unaliased(hint)
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        options, interval = _options(args[0])
        return options, next((a for a in reversed(args) if isinstance(a, Interval)), interval)
    if origin in (typing.Union, types.UnionType):
        parts = [_options(arg) for arg in args]
        intervals = [interval for _, interval in parts if interval]
        return tuple(each for options, _ in parts for each in options), (*intervals, None)[0]
    return (hint,), None


@per_class
def fields_of(kind: type) -> tuple[Field, ...]:
    """Read the fields of an optimizer's or a schedule's class."""
    if "__attrs_attrs__" not in vars(kind):
        raise RuleError(f"decorate {kind.__name__} with @attrs.frozen")
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except NameError as error:
        raise RuleError(
            f"the annotations of {kind.__name__} are read at run time, and {error}; "
            "import it at the top of the module"
        ) from None
    fields = []
    for attribute in attrs.fields(kind):
        options, interval = _options(hints.get(attribute.name))
        numeric = float in options and all(
            option in (float, int, type(None)) or typing.get_origin(option) is Callable
            for option in options
        )
        interval = interval or (Interval() if numeric else None)
        fields.append(Field(attribute.name, f"{kind.__name__}.{attribute.name}", options, interval))
    return tuple(fields)


@attrs.frozen
class Configured:
    """The base of optimizers and schedules: immutable, and validated when made."""

    if not TYPE_CHECKING:  # Checkers go by the `__init__` that attrs writes.

        def __new__(cls, *arguments, **keywords):
            """Name the fields that stand for torch's `betas`."""
            if "betas" in keywords and "betas" not in (names := attrs.fields_dict(cls)):
                betas = " and ".join(name for name in names if name.startswith("beta"))
                raise TypeError(f"{cls.__name__} has no 'betas'{betas and '; give it '}{betas}")
            new = object.__new__(cls)
            # Unpickling gives no arguments, and a pickle lacks the fields added since.
            for field in () if arguments or keywords else getattr(cls, "__attrs_attrs__", ()):
                if field.default is not attrs.NOTHING and type(field.default) is not attrs.Factory:
                    object.__setattr__(new, field.name, field.default)
            return new

    @final
    def __attrs_post_init__(self) -> None:
        for field in fields_of(type(self)):
            given = getattr(self, field.name)
            if (kept := field.clean(given)) is not given:
                object.__setattr__(self, field.name, kept)
        self.validate()

    def validate(self) -> None:
        """Check what concerns several fields at once. Raise `HyperparameterError` if it fails."""
