"""Layer states, branded with the type of their parameters and of their optimizer."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar, cast

import attrs

from typedopt.errors import RuleError
from typedopt.spec.layers import Layer
from typedopt.spec.roles import Roles
from typedopt.spec.traced import reading
from typedopt.trees import Record

P = TypeVar("P")
S = TypeVar("S")
N = TypeVar("N", bool, int, float)
# Invariant on purpose: with covariance, a checker would widen two different types to a common
# base and accept the mix-up.
O = TypeVar("O", bound=Layer)
W = TypeVar("W", bound=Layer)
T_co = TypeVar("T_co", covariant=True)
P_contra = TypeVar("P_contra", contravariant=True)

# A clock is a vector of integers: these two, and then each leaf's own count of updates.
STEP, APPLIED, COUNTS = range(3)


class Planned:
    """Gives a state room for the engine's plans. They are no field, so no copy or file has them."""

    __slots__ = ("_plans",)


@attrs.frozen(eq=False)
class State(Planned, Record, Generic[P, O]):
    """What the optimizer `O` remembers about parameters of type `P`.

    A subclass declares its slots as fields of type `P`, and scalars that all leaves share as
    fields of type `Tensor`. `update_inplace` changes the arrays, never the fields.

    `step` and the like are Python numbers, but arrays while they are traced or batched.
    """

    _clock: Any = attrs.field(default=None, kw_only=True, repr=False)
    # In the outermost state, what rounding has dropped from each 16-bit parameter.
    _residual: Any = attrs.field(default=None, kw_only=True, repr=False)
    # If a slot follows edits of the weights, each leaf's share. See `graph/edits.py`.
    _shares: Any = attrs.field(default=None, kw_only=True, repr=False)

    @property
    def step(self) -> int:
        """The number of updates applied. A skipped or accumulating call does not count."""
        return cast("int", reading(self._clock, int, STEP))

    @property
    def applied(self) -> bool:
        """Whether the last call applied an update."""
        return cast("bool", reading(self._clock, bool, APPLIED))

    @staticmethod
    def _read(scalar: object, kind: type[N]) -> N:
        """For a subclass's properties: return a shared scalar in the way that `step` is."""
        return cast("N", reading(scalar, kind))

    def copy(self) -> Self:
        """Return a state that shares no memory with this one."""
        return copy.deepcopy(self)

    def _brand(self) -> State[P, O]:
        return self


type AnyState = State[Any, Any]


class StateOf(Protocol[P, O, T_co]):
    """Reads as "T, which must be a State[P, O]": the generic bound that Python lacks."""

    def copy(self) -> T_co:
        """Tell the checker the state's exact class."""

    def _brand(self) -> State[P, O]: ...


class TrainState(NamedTuple, Generic[P, O]):
    """A state and the parameters that go with it."""

    state: State[P, O]
    params: P


class Inits(Protocol[P_contra, T_co]):
    """An optimizer, seen by what its `init` returns."""

    def init(self, params: P_contra) -> T_co:
        """Return the first state."""


class _Wraps(Generic[P, T_co]):
    """A covariant view of the inner optimizer, so that it can be matched against `Inits`."""

    __slots__ = ()


class _InnerState:
    def __get__(self, state: _Wraps[P, Inits[P, S]], owner: object) -> S:
        return cast("S", getattr(state, "wrapped", self))


if TYPE_CHECKING:

    @attrs.frozen(eq=False)
    class _TakesInner(State[P, W], Generic[P, W, O]):
        """Tells mypy that `attrs.evolve` may be given the inner state as `inner`."""

        _inner: State[P, O] = attrs.field(default=cast("Any", None), kw_only=True)

else:

    class _TakesInner(State[P, W], Generic[P, W, O]):
        __slots__ = ()


@attrs.frozen(eq=False)
class WrapperState(_TakesInner[P, W, O], _Wraps[P, O], Generic[P, W, O]):
    """The state of the wrapper `W` around the optimizer `O`.

    Attributes:
        wrapped: The inner state, as code that is generic in `O` sees it.
        inner: The same object, with the exact type that the inner optimizer's `init` returns.
    """

    wrapped: State[P, O]
    inner = _InnerState()

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        """Let the constructor, and so `attrs.evolve`, take the inner state under either name."""
        super().__attrs_init_subclass__()
        construct: Callable[..., None] = cls.__init__

        @functools.wraps(construct)
        def init(*positional: object, **fields: object) -> None:
            if "inner" in fields:
                fields["wrapped"] = fields.pop("inner")
            construct(*positional, **fields)

        setattr(cls, "__init__", init)  # noqa: B010


def clock_of(state: AnyState) -> Any:
    """Return a state's clock, or whatever stands for it in a template or a trace."""
    return state._clock  # noqa: SLF001


def residual_of(state: AnyState) -> Any:
    """Return a state's tree of residuals, or None if no parameter needs one."""
    return state._residual  # noqa: SLF001


def shares_of(state: AnyState) -> Any:
    """Return a state's vector of shares, or None if no slot of its own follows edits."""
    return state._shares  # noqa: SLF001


def with_fields(state: S, **values: object) -> S:
    """Copy a state shallowly, with some fields replaced."""
    new = copy.copy(state)
    for name, value in values.items():
        object.__setattr__(new, name, value)
    return new


def split(state: AnyState) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a state's fields of slots, and those that hold an inner state or a tuple of them."""
    if "__attrs_attrs__" not in vars(type(state)):
        raise RuleError(f"decorate {type(state).__name__} with @attrs.frozen(eq=False)")
    own, inner = {}, {}
    for field in attrs.fields(type(state)):
        value = getattr(state, field.name)
        if isinstance(value[0] if type(value) is tuple and value else value, State):
            inner[field.name] = value
        elif field.name not in ("_clock", "_residual", "_shares") and not isinstance(value, Roles):
            own[field.name] = value
    return own, inner


def inner_states(state: AnyState) -> list[AnyState]:
    """List the states directly inside a state."""
    values = split(state)[1].values()
    return [each for value in values for each in (value if type(value) is tuple else (value,))]


def state_layers(state: AnyState) -> Iterator[AnyState]:
    """Yield a state and all those inside it, outermost first."""
    yield state
    for inner in inner_states(state):
        yield from state_layers(inner)
